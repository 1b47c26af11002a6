"""Detect a truncated image file from its structure, without decoding pixels."""

import io
import re
import struct
from collections.abc import Callable

from PIL import TiffImagePlugin

from eyepost.imaging.formats import FileFormat

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_BMP_UNCOMPRESSED = (0, 3, 6)  # BI_RGB, BI_BITFIELDS, BI_ALPHABITFIELDS
_MAX_JP2_BOX_COUNT = 1000


def is_complete(content: bytes, file_format: FileFormat) -> bool:
    """Return whether all the image data of `content` is present. `file_format` must not be "dicom" or "zip"."""
    try:
        return _CHECKS[file_format](content)
    except struct.error:  # the header itself is truncated
        return False


def _has_jpeg_end_marker(content: bytes) -> bool:
    # Skip the header's segments, since an embedded thumbnail has an end marker of its own.
    offset = 2
    while marker := _JPEG_MARKER.search(content, offset):
        if marker.group() == b"\xff\xda":
            return content.rfind(b"\xff\xd9", marker.end()) > 0
        offset = marker.end() + struct.unpack_from(">H", content, marker.end())[0]
    return False


def _has_png_end_chunk(content: bytes) -> bool:
    return content.rfind(b"\0\0\0\0IEND\xaeB`\x82") > 0


def _has_all_tiff_strips(content: bytes) -> bool:
    try:
        tags = TiffImagePlugin.TiffImageFile(io.BytesIO(content)).tag_v2
        offsets = tags.get(TiffImagePlugin.STRIPOFFSETS) or tags[TiffImagePlugin.TILEOFFSETS]
        lengths = tags.get(TiffImagePlugin.STRIPBYTECOUNTS) or tags[TiffImagePlugin.TILEBYTECOUNTS]
        return all(offset + length <= len(content) for offset, length in zip(offsets, lengths, strict=True))
    except Exception:  # Pillow raises many types on a truncated header
        return False


def _has_all_bmp_rows(content: bytes) -> bool:
    """The length is computed from the dimensions, since some writers leave the header's size fields 0."""
    pixel_offset, header_size = struct.unpack_from("<II", content, 10)
    if header_size == 12:  # OS/2
        width, height, _, bit_depth = struct.unpack_from("<4H", content, 18)
    else:
        width, height, _, bit_depth, compression, compressed_size = struct.unpack_from("<iiHHII", content, 18)
        if compression not in _BMP_UNCOMPRESSED:
            return len(content) >= pixel_offset + compressed_size
    row_size = (width * bit_depth + 31) // 32 * 4
    return len(content) >= pixel_offset + row_size * abs(height)


def _has_all_riff_bytes(content: bytes) -> bool:
    return len(content) >= 8 + struct.unpack_from("<I", content, 4)[0]


def _has_jpeg2000_end_marker(content: bytes) -> bool:
    offset, end = 0, len(content)
    for _ in range(0 if content.startswith(b"\xff\x4f") else _MAX_JP2_BOX_COUNT):
        length, box_type = struct.unpack_from(">I4s", content, offset)
        if length == 1:
            length = struct.unpack_from(">Q", content, offset + 8)[0]
        offset = end = offset + length if length else len(content)  # length 0: the box runs to the end of the file
        if end > len(content):
            return False
        if box_type == b"jp2c":
            break
    return content[:end].rstrip(b"\0").endswith(b"\xff\xd9")


_CHECKS: dict[FileFormat, Callable[[bytes], bool]] = {
    "jpeg": _has_jpeg_end_marker,
    "png": _has_png_end_chunk,
    "tiff": _has_all_tiff_strips,
    "bmp": _has_all_bmp_rows,
    "webp": _has_all_riff_bytes,
    "jpeg2000": _has_jpeg2000_end_marker,
}
