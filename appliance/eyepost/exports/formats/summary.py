"""The referral and recall lists, each site's counts, and the HTML summary of them."""

from collections import Counter, defaultdict
from typing import IO

import jinja2
import msgspec

from eyepost.exports.row_buffer import RowBuffer, sort_rows
from eyepost.exports.rows import PhotoRow, Records, VisitRow
from eyepost.i18n import messages
from eyepost.rules.visit import REFERRAL_OUTCOMES


class SiteSummaryRow(msgspec.Struct, frozen=True):
    site: str
    device: str
    visits: int
    refer_urgent: int
    refer: int
    ungradable: int
    incomplete: int
    no_referral: int
    photos: int
    retakes: int
    open_questions: int
    drift: str


def list_referrals(records: Records) -> RowBuffer[VisitRow]:
    """Return the visits that refer, most urgent first and then by date."""
    referrals = (visit for visit in records.visits if visit.outcome in REFERRAL_OUTCOMES)
    return sort_rows(VisitRow, referrals, lambda visit: (REFERRAL_OUTCOMES.index(visit.outcome), visit.date))


def list_recalls(records: Records) -> RowBuffer[VisitRow]:
    """Return incomplete visits whose patient has had no outcome on that device since, oldest first."""
    incomplete = RowBuffer(
        VisitRow, (visit for visit in records.visits if visit.outcome == "incomplete" and visit.photos)
    )
    last_outcome_on = {(visit.device, visit.patient): "" for visit in incomplete}
    for visit in records.visits:
        if visit.outcome != "incomplete" and (key := (visit.device, visit.patient)) in last_outcome_on:
            last_outcome_on[key] = max(last_outcome_on[key], visit.date)
    recalls = (visit for visit in incomplete if visit.date > last_outcome_on[visit.device, visit.patient])
    return sort_rows(VisitRow, recalls, lambda visit: visit.date)


def list_unassigned_photos(records: Records) -> RowBuffer[PhotoRow]:
    """Return the referable photos that have no patient ID."""
    return RowBuffer(
        PhotoRow, (photo for photo in records.photos if photo.refer and photo.pending_confirmation == "patient")
    )


def summarize_sites(records: Records) -> RowBuffer[SiteSummaryRow]:
    """Return one row of counts for each device."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    sites = {}
    for photo in records.photos:
        sites[photo.device], device_counts = photo.site, counts[photo.device]
        device_counts["photos"] += 1
        device_counts["retakes"] += photo.status in ("retake", "not_fundus")
        device_counts["open_questions"] += bool(photo.pending_confirmation)
    for visit in records.visits:
        sites[visit.device] = visit.site
        counts[visit.device].update(["visits", visit.outcome] if visit.photos else [])
    rows = (
        SiteSummaryRow(
            site,
            device,
            **{name: counts[device][name] for name in SiteSummaryRow.__struct_fields__[2:-1]},
            drift=" ".join(records.drift.get(device, ())),
        )
        for device, site in sites.items()
    )
    return RowBuffer(SiteSummaryRow, rows)


def write_summary(records: Records, file: IO[bytes]) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("eyepost.exports.formats", "."), autoescape=True)
    environment.get_template("summary.html").stream(
        sites=summarize_sites(records),
        referrals=list_referrals(records),
        unassigned_photos=list_unassigned_photos(records),
        recalls=list_recalls(records),
        overreads=RowBuffer(VisitRow, (visit for visit in records.visits if visit.overread_first)),
        conflicts=RowBuffer(VisitRow, (visit for visit in records.visits if visit.conflict)),
        messages=messages,
    ).dump(file, "utf-8")
