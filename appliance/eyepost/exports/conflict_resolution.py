"""Choose one row from the exported versions of each visit and photo.

A version supersedes another if its version vector includes all the other's changes. After a restore, a rebuild or
the use of two copies of a device, neither may: then the worse result is kept, with `conflict` set.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from eyepost.exports.row_buffer import RowBuffer, sort_rows
from eyepost.exports.rows import PhotoRow, VisitRow, decode_history
from eyepost.output_schema import (
    derive_referral_reasons,
)
from eyepost.rules.visit import OUTCOMES, REFERRAL_OUTCOMES


class Version[Row: (VisitRow, PhotoRow)](msgspec.Struct, frozen=True):
    row: Row
    exported_at: str


def resolve_versions(
    visit_versions: Iterable[Version[VisitRow]], photo_versions: Iterable[Version[PhotoRow]]
) -> tuple[RowBuffer[VisitRow], RowBuffer[PhotoRow]]:
    """Return one row for each visit that is not withdrawn, and one for each photo, in no defined order."""
    photos: RowBuffer[PhotoRow] = RowBuffer(PhotoRow)
    occupied_uids: set[str | None] = set()  # visits that still have a photo
    reviewed_uids: set[str | None] = set()  # visits that have a photo with a referable clinician's grade
    destinations: dict[str | None, set[str | None]] = defaultdict(set)  # by visit: where photos that left it are now
    for versions in _group_versions(Version[PhotoRow], photo_versions, lambda version: version.row.photo):
        photos.append(photo := _select_row(versions, _rank_photo))
        occupied_uids.add(photo.visit)
        if _has_referable_review(photo):
            reviewed_uids.add(photo.visit)
        for previous_uid in {version.row.visit for version in versions} - {photo.visit, None}:
            destinations[previous_uid].add(photo.visit)
    destinations = {uid: targets for uid, targets in destinations.items() if uid not in occupied_uids}
    deferred_uids = reviewed_uids.union(destinations, *destinations.values())

    visits: RowBuffer[VisitRow] = RowBuffer(VisitRow)
    deferred: dict[str, VisitRow] = {}  # only the visits that the rules below can change are held decoded
    worst_versions: dict[str, VisitRow] = {}
    for row_versions in _group_versions(Version[VisitRow], visit_versions, lambda version: version.row.visit):
        visit = _select_row(row_versions, _rank_visit)
        if visit.visit in deferred_uids:
            deferred[visit.visit] = visit
            if visit.visit in reviewed_uids:
                worst_versions[visit.visit] = max((version.row for version in row_versions), key=_rank_visit)
        elif visit.photos:
            visits.append(visit)
    for uid, visit in list(deferred.items()):
        if visit.photos and not visit.conflict and uid in destinations:
            _retire_visit(deferred, visit, [deferred[other] for other in destinations[uid] if other in deferred])
    for uid, visit in deferred.items():
        # Version 1 rows have no vector, so two live copies show only as this contradiction.
        if uid in worst_versions and visit.outcome not in REFERRAL_OUTCOMES:
            visit = replace(worst_versions[uid], conflict=True)
        if visit.photos:
            visits.append(visit)
    return visits, photos


def _group_versions[Item](
    item_type: object, versions: Iterable[Item], get_uid: Callable[[Item], str]
) -> Iterator[list[Item]]:
    return (list(group) for _, group in itertools.groupby(sort_rows(item_type, versions, get_uid), get_uid))


def _select_row[Row: (VisitRow, PhotoRow)](versions: Sequence[Version[Row]], rank: Callable[[Row], int]) -> Row:
    latest_first = sorted(versions, key=lambda version: version.exported_at, reverse=True)
    heads: list[Version[Row]] = []
    for version in latest_first:
        if not any(_is_successor(head, version) for head in heads):
            heads = [head for head in heads if not _is_successor(version, head)]
            heads.append(version)
    worst = max((head.row for head in heads), key=rank)
    is_conflict = len({(rank(head.row), head.row.patient) for head in heads}) > 1
    return replace(worst, conflict=True) if is_conflict else worst


def _is_successor[Row: (VisitRow, PhotoRow)](version: Version[Row], other: Version[Row]) -> bool:
    history, other_history = decode_history(version.row), decode_history(other.row)
    if history == other_history or any(history.get(key, -1) < value for key, value in other_history.items()):
        return False
    # In version 1, a later export with a lower revision comes from a restored copy, which may have changed since.
    return bool(other.row.history) or version.exported_at >= other.exported_at


def _retire_visit(visits: dict[str, VisitRow], visit: VisitRow, destinations: Sequence[VisitRow]) -> None:
    """Remove `visit`, all of whose photos have left it with no export saying so.

    If a rebuild regrouped them under the same patient with a milder outcome, that visit takes this one's results.
    """
    del visits[visit.visit]
    for successor in destinations:
        if (
            successor.patient == visit.patient
            and visit.outcome in REFERRAL_OUTCOMES
            and _rank_visit(successor) < _rank_visit(visit)
        ):
            visits[successor.visit] = replace(visit, visit=successor.visit, conflict=True)


def _rank_visit(row: VisitRow) -> int:
    return OUTCOMES.index(row.outcome)


def _rank_photo(row: PhotoRow) -> int:
    """Order by whether the photo refers, then by a clinician's grade."""
    is_referable = _has_referable_review(row) if row.clinician_grade is not None else bool(row.refer)
    return 10 * is_referable + (-1 if row.clinician_grade is None else row.clinician_grade)


def _has_referable_review(row: PhotoRow) -> bool:
    if row.clinician_grade is None:
        return False
    return bool(derive_referral_reasons(row.clinician_grade, row.clinician_macular_risk, row.clinician_other_disease))
