"""Classify a file whose image is already stored. One image counts for one patient."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from eyepost.result import Eye
from eyepost.rules.assignment import PatientAssignment, is_same_patient


class StoredCopy(NamedTuple):
    """A stored photo with the same image content."""

    photo_id: int
    basename: str
    patient_ids: tuple[str | None, ...]  # as it arrived, and as it is now
    eyes: tuple[Eye | None, ...]  # as it arrived, and as it is now
    is_unclaimed: bool  # the page is asking whose it is
    is_twin: bool  # the same shot in another encoding, such as a DICOM file's JPEG


class DuplicateDecision(NamedTuple):
    """`resend`: ignore the file. `claim`: it names the patient of `photo_id`. `duplicate`: store it and ask."""

    action: Literal["resend", "claim", "duplicate"]
    photo_id: int


def classify_duplicate(
    basename: str, assignment: PatientAssignment, eye: Eye | None, copies: Sequence[StoredCopy]
) -> DuplicateDecision | None:
    """Decide what a new file adds to `copies`. Returns None if there are none."""
    is_certain = assignment.patient_id is not None and not assignment.needs_confirmation
    is_stated = assignment.source not in (None, "active_visit")

    def is_resend(copy: StoredCopy) -> bool:
        if (copy.is_twin and not is_stated) or (copy.basename == basename and not is_certain):
            return True
        has_same_eye = eye is None or eye in copy.eyes or not any(copy.eyes)
        return has_same_eye and any(is_same_patient(assignment.patient_id, known) for known in copy.patient_ids)

    claimable = [copy for copy in copies if copy.is_unclaimed and is_certain and (is_stated or not copy.is_twin)]
    if resent := next((copy for copy in copies if copy not in claimable and is_resend(copy)), None):
        return DuplicateDecision("resend", resent.photo_id)
    if claimable:
        return DuplicateDecision("claim", claimable[0].photo_id)
    return DuplicateDecision("duplicate", copies[0].photo_id) if copies else None
