"""The rows of an export, from which every format is written."""

import dataclasses
import re
from pathlib import PurePosixPath

import msgspec

from eyepost.exports.row_buffer import RowBuffer
from eyepost.i18n.message_formatting import format_eye_result
from eyepost.rules.visit import Outcome
from eyepost.store.records import Photo, VersionVector, Visit


class VisitRow(msgspec.Struct, frozen=True, kw_only=True):
    patient: str
    outcome: Outcome
    date: str
    due_on: str | None
    right_outcome: Outcome
    right_grade: int | None
    right_macular_risk: int | None
    left_outcome: Outcome
    left_grade: int | None
    left_macular_risk: int | None
    photos: int  # 0 withdraws a visit that was exported before all its photos were moved away
    site: str
    opened_at: str
    clock_trusted: bool
    device: str
    visit: str
    revision: int
    # Added in version 2; the defaults are what a version 1 row is read as.
    referral_reasons: str = ""
    right_result: str = ""  # in words, as on the page and the letter
    left_result: str = ""
    finished: bool | None = None
    overread_first: bool = False
    backdated: bool = False  # `date` is the camera's, and `opened_at` is when the photos arrived
    clock_confirmed: bool | None = None
    conflict: bool = False  # set by `merge`: two histories disagree, and this is the worse outcome
    history: str = ""


class PhotoRow(msgspec.Struct, frozen=True, kw_only=True):
    patient: str | None
    eye: str | None
    file: str
    status: str
    reasons: str
    gradeability: float
    grade: int | None
    severity: float | None
    p_referable: float | None
    refer: bool | None
    macular_risk: int | None
    macula_in_view: bool | None
    pending_confirmation: str | None = msgspec.field(name="question")
    clinician: str | None
    clinician_grade: int | None
    clinician_macular_risk: int | None
    received_at: str
    source: str
    latency_ms: float | None
    model: str
    backend: str
    image: str | None  # its path in an export that includes the photos
    site: str
    device: str
    visit: str | None
    photo: str
    revision: int
    # Added in version 2.
    acquired_on: str | None = None
    patient_source: str | None = None
    uncertain: bool | None = None
    p_other_disease: float | None = None
    referral_reasons: str = ""
    clinician_other_disease: bool | None = None
    conflict: bool = False
    history: str = ""


@dataclasses.dataclass(frozen=True)
class Records:
    visits: RowBuffer[VisitRow] = dataclasses.field(default_factory=lambda: RowBuffer(VisitRow))
    photos: RowBuffer[PhotoRow] = dataclasses.field(default_factory=lambda: RowBuffer(PhotoRow))
    drift: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # codes at the time of export, by device


def make_visit_row(visit: Visit, site: str, device: str) -> VisitRow:
    right, left = visit.state.right, visit.state.left
    return VisitRow(
        patient=visit.patient,
        outcome=visit.state.outcome,
        date=visit.day,
        due_on=visit.due_on,
        right_outcome=right.outcome,
        right_grade=right.grade,
        right_macular_risk=right.macular_risk,
        left_outcome=left.outcome,
        left_grade=left.grade,
        left_macular_risk=left.macular_risk,
        photos=visit.photo_count,
        site=site,
        opened_at=visit.opened_at.local.isoformat(timespec="seconds"),
        clock_trusted=visit.has_valid_day,
        device=device,
        visit=visit.uid,
        revision=visit.revision,
        referral_reasons=" ".join(visit.state.referral_reasons),
        right_result=format_eye_result(right, str),
        left_result=format_eye_result(left, str),
        finished=visit.state.finished,
        overread_first=visit.state.overread_first,
        backdated=visit.is_backdated,
        clock_confirmed=visit.opened_at.clock_confirmed,
        history=_encode_history(visit.history),
    )


def make_photo_row(photo: Photo, visit_uid: str | None, site: str, device: str, include_image: bool) -> PhotoRow:
    review, blob_path = photo.review, photo.ingest_metadata.blob_path
    photo_fields = photo.to_dict()
    return PhotoRow(
        **{
            name: photo_fields[name]
            for name in PhotoRow.__struct_fields__
            if name in photo_fields and name not in ("reasons", "referral_reasons", "visit")
        },
        pending_confirmation=photo.pending_confirmation,
        reasons=" ".join(photo.result.reasons),
        clinician=review.actor if review else None,
        clinician_grade=review.grade if review else None,
        clinician_macular_risk=review.macular_risk if review else None,
        # Names inside an encrypted ZIP are readable without the passphrase, so they contain no patient data.
        image=f"photos/{photo.uid}{PurePosixPath(blob_path).suffix}" if include_image and blob_path else None,
        site=site,
        device=device,
        visit=visit_uid,
        photo=photo.uid,
        revision=photo.revision,
        referral_reasons=" ".join(photo.result.referral_reasons),
        clinician_other_disease=review.other_disease if review else None,
        history=_encode_history(photo.history),
    )


def decode_history(row: VisitRow | PhotoRow) -> VersionVector:
    """Return the version vector of `row`. All changes made under version 1 count as the session `v1`."""
    entries = re.findall(r"(\w+):(\d{1,18})", row.history)
    return {session: int(revision) for session, revision in entries} or {"v1": row.revision}


def _encode_history(history: VersionVector) -> str:
    return " ".join(f"{session}:{revision}" for session, revision in history.items())
