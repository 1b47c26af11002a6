"""Read a file's metadata: its DICOM or EXIF tags first, then its name."""

import io
import warnings
from collections.abc import Callable
from dataclasses import replace
from datetime import date

from eyepost.imaging import formats
from eyepost.metadata.date_parser import parse_dates
from eyepost.metadata.filename_parser import parse_filename
from eyepost.metadata.photo_metadata import PhotoMetadata
from eyepost.rules.assignment import IdClaim

_EXIF_IFD, _DATE_TIME_ORIGINAL, _DATE_TIME_DIGITIZED, _DATE_TIME = 0x8769, 0x9003, 0x9004, 0x0132

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # malformed EXIF only means that there is no date


def read_photo_metadata(name: str, content: bytes, pattern: str | None = None) -> PhotoMetadata:
    """Return all the metadata of the file `name`. Raises `UnreadableError` for malformed DICOM."""
    from_name = parse_filename(name, pattern)
    if formats.detect_format(content) == "dicom":
        return _merge_dicom_tags(from_name, content, read_pixel_data=True)
    return replace(from_name, acquisition_dates=_read_exif_dates(content) or from_name.acquisition_dates)


def read_laterality_metadata(name: str, content: bytes) -> PhotoMetadata:
    """Like `read_photo_metadata`, but skip EXIF and the pixel hash, which grading does not need."""
    from_name = parse_filename(name)
    return _merge_dicom_tags(from_name, content, False) if formats.detect_format(content) == "dicom" else from_name


def _merge_dicom_tags(from_name: PhotoMetadata, content: bytes, read_pixel_data: bool) -> PhotoMetadata:
    from eyepost.metadata.dicom_tags import read_dicom_tags  # pydicom is slow to import

    tags = read_dicom_tags(content, read_pixel_data)
    id_claim = replace(tags.id_claim, source="dicom_tag")
    if tags.id_claim == IdClaim():
        is_named_without_id = tags.demographics.name is not None and from_name.id_claim == IdClaim()
        id_claim = IdClaim(is_unusable=True) if is_named_without_id else from_name.id_claim
    laterality = tags if tags.eye or tags.eye_conflict else from_name
    return replace(
        tags,
        id_claim=id_claim,
        eye=laterality.eye,
        eye_conflict=laterality.eye_conflict,
        acquisition_dates=tags.acquisition_dates or from_name.acquisition_dates,
    )


def _read_exif_dates(content: bytes) -> tuple[date, ...]:
    from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

    readers: dict[str, Callable[[io.BytesIO], Image.Image]] = {
        "jpeg": JpegImagePlugin.JpegImageFile,
        "png": PngImagePlugin.PngImageFile,
        "tiff": TiffImagePlugin.TiffImageFile,
        "webp": WebPImagePlugin.WebPImageFile,
    }
    if (reader := readers.get(formats.detect_format(content) or "")) is None:
        return ()
    try:
        exif = Image.Image.getexif(reader(io.BytesIO(content)))  # PNG's override would decode the pixels
        tags = {**exif, **exif.get_ifd(_EXIF_IFD)}
    except Exception:  # Pillow raises many types on a malformed header; the decoder reports those
        return ()
    values = (str(tags.get(tag, "")) for tag in (_DATE_TIME_ORIGINAL, _DATE_TIME_DIGITIZED, _DATE_TIME))
    return next(filter(None, map(parse_dates, values)), ())
