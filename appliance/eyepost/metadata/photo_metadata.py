"""The metadata record, and the validation of its values."""

import unicodedata
from dataclasses import dataclass, field
from datetime import date

from eyepost import limits
from eyepost.result import Eye
from eyepost.rules.assignment import Demographics, IdClaim


@dataclass(frozen=True)
class PhotoMetadata:
    """What a file's tags or name state. `acquisition_dates` has two entries if day and month can be swapped."""

    id_claim: IdClaim = field(default_factory=IdClaim)
    eye: Eye | None = None
    eye_conflict: bool = False  # both eyes are stated, or the statements contradict each other
    acquisition_dates: tuple[date, ...] = ()
    demographics: Demographics = field(default_factory=Demographics)
    sop_instance_uid: str | None = None
    pixel_hash: str | None = None  # of DICOM pixel data alone, so the same under any tags


def normalize_patient_id(text: str | None) -> str | None:
    """Return `text` in NFC without outer whitespace, or None if it is empty, overlong or has control characters."""
    text = unicodedata.normalize("NFC", text or "").strip()
    return text if 0 < len(text) <= limits.MAX_PATIENT_ID_LENGTH and text.isprintable() else None
