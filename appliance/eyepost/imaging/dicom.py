"""Parse a DICOM file, and decode its pixel data."""

import io
import warnings

import cv2
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import pixel_array

from eyepost.array_types import ImageArray
from eyepost.errors import UnreadableError
from eyepost.imaging.field_of_view import resize_image
from eyepost.imaging.formats import check_pixels, detect_format, make_truncated_error
from eyepost.imaging.jpeg import choose_downscale_factor, decode_jpeg

# pydicom's warnings quote the values of tags, which may name a patient.
warnings.filterwarnings("ignore", module="pydicom")
pydicom.config.logger.propagate = False

TRANSFER_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEGLSNearLossless,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.RLELossless,
    uid.ExplicitVRBigEndian,
)

_UNDEFINED_LENGTH = 0xFFFFFFFF
_SYNTAXES_BY_FRAME_MARKER = {
    0xC0: uid.JPEGBaseline8Bit,
    0xC1: uid.JPEGExtended12Bit,
    0xC3: uid.JPEGLossless,
    0xF7: uid.JPEGLSNearLossless,  # its decoder also reads lossless JPEG-LS
}


def decode_dicom(content: bytes, min_short_side: int | None) -> tuple[ImageArray, int, int]:
    """Return the first frame as BGR or grey pixels of 8 or 16 bits, its downscale factor, and the frame count."""
    dataset = open_dataset(content)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count > 1 and dataset.get("Modality") == "OPT":
        raise UnreadableError("unsupported", "The DICOM file is an OCT volume (Modality OPT), not a photo.")
    check_pixels(dataset.Columns, dataset.Rows)
    photometric_interpretation = dataset.PhotometricInterpretation
    if dataset.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit:
        pixels, downscale_factor = decode_jpeg(
            get_frame(dataset.PixelData, 0, number_of_frames=frame_count), min_short_side
        )
        # libjpeg takes unmarked components for YCbCr, and senders mislabel both ways. A background that is
        # black in RGB comes out bright green if read as YCbCr, which no true photo's does.
        blue, green, red = np.median(pixels[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0)
        if photometric_interpretation != "RGB" or green < max(blue, red) + 80:
            return pixels, downscale_factor, frame_count
    pixels = pixel_array(dataset, index=0, view_only=True)  # converted to RGB from any YBR interpretation
    if photometric_interpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
    pixels = pixels.astype(np.uint8 if pixels.itemsize == 1 else np.uint16, copy=False)
    if pixels.itemsize == 2 and 8 < dataset.BitsStored < 16:
        pixels = pixels << (16 - dataset.BitsStored)
    if (
        downscale_factor := choose_downscale_factor(dataset.Columns, dataset.Rows, min_short_side)
    ) > 1:  # before the channels are copied
        pixels = resize_image(pixels, dataset.Columns // downscale_factor, dataset.Rows // downscale_factor)
    return (cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels), downscale_factor, frame_count


def open_dataset(content: bytes, read_pixel_data: bool = True) -> pydicom.Dataset:
    """Parse `content`. With `read_pixel_data`, raise `UnreadableError` unless its pixel data is complete."""
    if uid.DeflatedExplicitVRLittleEndian.encode() in content[:1024]:  # would be inflated whole, without limit
        raise UnreadableError("unsupported", "Deflated DICOM is not supported.")
    try:
        dataset = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=not read_pixel_data, force=True)
        if not read_pixel_data:
            return dataset
        if "PixelData" not in dataset:
            if "EncapsulatedDocument" in dataset or "DirectoryRecordSequence" in dataset:
                raise UnreadableError("no_picture", "The DICOM file is a report or an index, not a picture.")
            raise make_truncated_error()
        element = dataset.get_item("PixelData")
        length = getattr(element, "length", _UNDEFINED_LENGTH)
        if not isinstance(dataset.PixelData, bytes) or (
            length != _UNDEFINED_LENGTH and len(dataset.PixelData) < length
        ):
            raise make_truncated_error()
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = _infer_transfer_syntax(
                dataset, is_encapsulated=length == _UNDEFINED_LENGTH
            )
    except UnreadableError:
        raise
    except Exception as error:  # pydicom raises a dozen types on a broken stream
        raise UnreadableError("damaged", "The DICOM file is damaged or cut off.") from error
    return dataset


def _infer_transfer_syntax(dataset: pydicom.Dataset, is_encapsulated: bool) -> uid.UID:
    """For a file without file meta information: from the dataset's encoding, or the first frame's header."""
    if not is_encapsulated:
        is_implicit_vr, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        return uid.ImplicitVRLittleEndian if is_implicit_vr else explicit_syntax
    frame = get_frame(dataset.PixelData, 0, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
    if (frame_format := detect_format(frame)) != "jpeg":
        return uid.JPEG2000 if frame_format == "jpeg2000" else uid.RLELossless
    offset = 2
    while frame[offset + 1] not in _SYNTAXES_BY_FRAME_MARKER:
        offset += 2 + int.from_bytes(frame[offset + 2 : offset + 4])
    return _SYNTAXES_BY_FRAME_MARKER[frame[offset + 1]]
