"""Read photo metadata from DICOM tags."""

import hashlib
import re

import pydicom

from eyepost.errors import UnreadableError
from eyepost.imaging.dicom import open_dataset
from eyepost.metadata.date_parser import parse_dates
from eyepost.metadata.photo_metadata import PhotoMetadata, normalize_patient_id
from eyepost.result import Eye
from eyepost.rules.assignment import Demographics, IdClaim

_LATERALITY_TAGS = ("ImageLaterality", "Laterality")
_DATE_TAGS = ("AcquisitionDateTime", "AcquisitionDate", "ContentDate", "StudyDate")
_DEMOGRAPHIC_TAGS = ("PatientName", "PatientBirthDate", "IssuerOfPatientID")
_TAGS = ("SOPInstanceUID", "PatientID", *_LATERALITY_TAGS, *_DATE_TAGS, *_DEMOGRAPHIC_TAGS)
_EYES: dict[str, Eye] = {"R": "right", "L": "left"}
_PLACEHOLDER = re.compile(r"(unknown|anonymous|anonymized|no ?id|no ?name|none|[ ^])*", re.IGNORECASE)
_MISDECODED = re.compile("\\ufffd|[\\xc2-\\xf4][\\x80-\\xbf]")  # a replacement character, or UTF-8 read as Latin-1
_MAX_DEMOGRAPHIC_LENGTH = 200


def read_dicom_tags(content: bytes, read_pixel_data: bool = True) -> PhotoMetadata:
    """Parse `content`. With `read_pixel_data`, also check that the pixel data is complete, and hash it."""
    dataset = open_dataset(content, read_pixel_data)
    try:
        values = {name: str(dataset.get(name) or "").strip() for name in _TAGS}  # pydicom parses on first access
    except Exception as error:  # it raises a dozen types on a malformed value
        raise UnreadableError("damaged", "The DICOM file is damaged or cut off.") from error
    lateralities = {values[name].upper() for name in _LATERALITY_TAGS} - {"", "U"}
    eye = _EYES.get(next(iter(lateralities))) if len(lateralities) == 1 else None
    demographics = Demographics(
        *(
            None if _PLACEHOLDER.fullmatch(text := values[name][:_MAX_DEMOGRAPHIC_LENGTH]) else text
            for name in _DEMOGRAPHIC_TAGS
        )
    )
    return PhotoMetadata(
        id_claim=_read_id_claim(dataset, values["PatientID"]),
        eye=eye,
        eye_conflict=bool(lateralities) and eye is None,
        acquisition_dates=next(filter(None, (parse_dates(values[name]) for name in _DATE_TAGS)), ()),
        demographics=demographics,
        sop_instance_uid=values["SOPInstanceUID"] or None,
        pixel_hash=hashlib.sha256(dataset.PixelData).hexdigest() if read_pixel_data else None,
    )


def _read_id_claim(dataset: pydicom.Dataset, text: str) -> IdClaim:
    """A Patient ID is unusable if it is multi-valued (it has a backslash) or its encoding is undeclared or wrong."""
    if _PLACEHOLDER.fullmatch(text[:_MAX_DEMOGRAPHIC_LENGTH]):
        return IdClaim()
    if not isinstance(dataset.PatientID, str) or _MISDECODED.search(text):
        return IdClaim(is_unusable=True)
    patient_id = normalize_patient_id(text)
    return IdClaim(patient_id, is_unusable=patient_id is None)
