"""Which patient, eye and day a photo belongs to, and what must be asked before it can clear an eye.

Days are proleptic Gregorian ordinals, as `date.toordinal` gives them.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

from eyepost.result import Eye, Result

PatientSource = Literal["dicom_tag", "filename", "zip_name", "active_visit", "operator"]
Doubt = Literal["same_patient", "identity", "date"]  # raised at ingest, and stored until answered
PendingConfirmation = Literal["patient", "duplicate", "same_patient", "identity", "date", "eye"]

MIN_PLAUSIBLE_DAY = 733774  # 2010-01-02; an earlier date comes from a clock that was reset
MIDNIGHT_GRACE_SECONDS = 3600  # a photo may be taken just before midnight and arrive just after
MAX_QUEUED_UNNAMED_PHOTOS = 4  # more at once looks like a copied memory card


@dataclass(frozen=True)
class IdClaim:
    """What a name or tag says about the patient: an ID, nothing (the default), or something unusable.

    `candidates` are the parts of an unusable name that could be the whole ID.
    """

    patient_id: str | None = None
    is_unusable: bool = False
    candidates: tuple[str, ...] = ()
    source: PatientSource = "filename"


@dataclass(frozen=True)
class Demographics:
    """The DICOM attributes that tell two people with the same ID apart."""

    name: str | None = None
    birth_date: str | None = None
    issuer: str | None = None

    @property
    def description(self) -> str:
        """The known attributes, as one line for display."""
        return ", ".join(filter(None, astuple(self))).replace("^", " ")


class ActivePatient(NamedTuple):
    """The patient whom the Now page named when a file first appeared."""

    patient_id: str
    is_expecting_photo: bool  # a person opened the visit, it is still active, and it needs a photo


class PatientAssignment(NamedTuple):
    patient_id: str | None = None
    source: PatientSource | None = None
    needs_confirmation: bool = False


class DayAssignment(NamedTuple):
    backdated_to: int | None = None  # None: the photo was taken when it arrived
    needs_confirmation: bool = False


def make_patient_key(patient_id: str) -> str:
    """Return the form in which IDs are compared: letter case is ignored, and `007` differs from `7`."""
    return unicodedata.normalize("NFC", patient_id.casefold())


def is_same_patient(first: str | None, second: str | None) -> bool:
    """Return whether two IDs have the same key. None matches nothing."""
    return first is not None and second is not None and make_patient_key(first) == make_patient_key(second)


def assign_patient(
    claim: IdClaim, zip_patient_id: str | None, active: ActivePatient | None, is_single_live_photo: bool
) -> PatientAssignment:
    """Choose a photo's patient. The default `PatientAssignment` means that the operator must be asked."""
    if claim.patient_id:
        is_contradicted = zip_patient_id is not None and not is_same_patient(claim.patient_id, zip_patient_id)
        return PatientAssignment() if is_contradicted else PatientAssignment(claim.patient_id, claim.source)
    if zip_patient_id and claim.source != "dicom_tag":
        return PatientAssignment(zip_patient_id, "zip_name")
    if active is None or not is_single_live_photo:
        return PatientAssignment()
    if claim.is_unusable:
        is_match = any(is_same_patient(candidate, active.patient_id) for candidate in claim.candidates)
        return PatientAssignment(active.patient_id, "filename") if is_match else PatientAssignment()
    return PatientAssignment(active.patient_id, "active_visit", needs_confirmation=not active.is_expecting_photo)


def select_acquisition_day(readings: Sequence[int], today: int) -> int | None:
    """Choose among the readings of an ambiguous date: `today`, else the first that is not in the future."""
    return min(readings, key=lambda day: (day != today, day > today), default=None)


def assign_day(
    acquisition_day: int | None, current_days: Collection[int], camera_offsets: Collection[int], is_batch: bool
) -> DayAssignment:
    """Date a photo from its camera's `acquisition_day`.

    `current_days` is the day of arrival, with the day before just after midnight. `camera_offsets` are the day
    counts by which the operator has confirmed a camera's clock to be behind. A plausible earlier date is believed for a
    backlog or a ZIP (`is_batch`); on a live photo it may be a wrong clock, so it needs confirmation.
    """
    if acquisition_day is None or any(acquisition_day + offset in current_days for offset in (0, *camera_offsets)):
        return DayAssignment()
    if MIN_PLAUSIBLE_DAY <= acquisition_day < min(current_days):
        return DayAssignment(acquisition_day, needs_confirmation=not is_batch)
    return DayAssignment(needs_confirmation=True)


def has_demographic_conflict(demographics: Demographics, accepted: Iterable[Demographics]) -> bool:
    """Return whether any attribute differs from its latest known value in `accepted`, which is newest first."""
    columns = zip(astuple(demographics), *map(astuple, accepted), strict=True)
    for value, *accepted_values in columns:
        latest = next(filter(None, accepted_values), None)
        if value and latest and _split_words(value) != _split_words(latest):
            return True
    return False


def has_laterality_doubt(result: Result, reported_eye: Eye | None, is_contradicted: bool) -> bool:
    """Return whether the anatomy fails to confirm `reported_eye`. Only a graded photo must have readable anatomy."""
    if is_contradicted:
        return True
    if result.anatomy_eye is None:
        return reported_eye is None or result.status == "graded"
    return reported_eye not in (None, result.anatomy_eye)


def select_pending_confirmation(
    *, has_patient: bool, is_duplicate: bool, doubts: Collection[Doubt], has_unconfirmed_laterality: bool
) -> PendingConfirmation | None:
    """Return the first open question about a fundus photo. While there is one, it can refer but not clear."""
    is_open: dict[PendingConfirmation, bool] = {
        "patient": not has_patient,
        "duplicate": is_duplicate,
        "same_patient": "same_patient" in doubts,
        "identity": "identity" in doubts,
        "date": "date" in doubts,
        "eye": has_unconfirmed_laterality,
    }
    return next((question for question, value in is_open.items() if value), None)


def _split_words(text: str) -> list[str]:
    return sorted(re.findall(r"[^\s^,.=]+", make_patient_key(text)))
