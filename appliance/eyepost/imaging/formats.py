"""Detect a file's format from its content, and read it within the size limits."""

import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from eyepost import limits
from eyepost.errors import UnreadableError

FileFormat = Literal["jpeg", "png", "tiff", "bmp", "webp", "jpeg2000", "dicom", "zip"]

SUFFIXES: dict[FileFormat, str] = {
    "jpeg": ".jpg",
    "png": ".png",
    "tiff": ".tif",
    "bmp": ".bmp",
    "webp": ".webp",
    "jpeg2000": ".jp2",
    "dicom": ".dcm",
    "zip": ".zip",
}
SUFFIX_ALIASES = (".jpeg", ".jpe", ".tiff", ".dib", ".j2k", ".j2c", ".jpf", ".jpx", ".dicom")
_UNSUPPORTED_SUFFIXES = (".gif", ".heic", ".heif", ".avif", ".jxl", ".dng", ".cr2", ".cr3", ".nef")
_PHOTO_SUFFIXES = {*SUFFIXES.values(), *SUFFIX_ALIASES, *_UNSUPPORTED_SUFFIXES} - {".zip"}
HEAD_BYTES = 132
_SIGNATURES: dict[FileFormat, bytes] = {  # regular expressions
    "jpeg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n\x1a\n",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00{3}",  # ends with the size of a known DIB header
    "webp": rb"RIFF.{4}WEBP",
    "jpeg2000": rb"\x00{3}\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",  # a JP2 container, or a bare codestream
    "zip": rb"PK\x03\x04",
}
_DICOM_FIRST_GROUPS = (0x0002, 0x0008)  # the file meta information, or else the first group of any image


def detect_format(head: bytes) -> FileFormat | None:
    """Return the format that the first `HEAD_BYTES` of a file indicate, or None."""
    if head[128:HEAD_BYTES] == b"DICM":  # first, since a DICOM preamble may pose as a TIFF header
        return "dicom"
    matches = (name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL))
    return next(matches, "dicom" if _is_bare_dicom(head[:HEAD_BYTES]) else None)


def _is_bare_dicom(head: bytes) -> bool:
    """Return whether `head` is DICOM without a preamble: two well-formed data elements with ascending tags."""
    byte_order = "<" if head[:1] != b"\0" else ">"
    offset, previous_tag = 0, (0, 0)
    for _ in range(2):
        if offset + 12 > len(head):
            return False
        group, element, vr, length = struct.unpack_from(f"{byte_order}HH2sH", head, offset)
        if group not in _DICOM_FIRST_GROUPS or element > 0x00FF or (group, element) <= previous_tag:
            return False
        if vr == b"OB":  # explicit VR with a 32-bit length
            length = 4 + struct.unpack_from(f"{byte_order}I", head, offset + 8)[0]
        elif not re.fullmatch(rb"[A-Z]{2}", vr):  # implicit VR
            length = struct.unpack_from("<I", head, offset + 4)[0]
        offset, previous_tag = offset + 8 + length, (group, element)
    return True


def has_photo_suffix(name: str) -> bool:
    """Return whether `name` has an image suffix, so that a read failure is reported. False if hidden."""
    path = Path(name)
    return path.suffix.lower() in _PHOTO_SUFFIXES and not path.name.startswith(".")


def read_head(path: Path) -> bytes:
    """Return the first `HEAD_BYTES` of the regular file `path`, or raise `UnreadableError`."""
    with _open_regular_file(path) as file:
        return file.read(HEAD_BYTES)


def read_file(path: Path) -> bytes:
    """Return the content of the regular file `path`. Raises `UnreadableError` if it fails or is too large."""
    with _open_regular_file(path) as file:
        check_size(path.stat().st_size)
        return file.read()


@contextmanager
def _open_regular_file(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableError("cannot_open", "This is not an ordinary file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UnreadableError("cannot_open", f"The file cannot be opened: {error.strerror}.") from error


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Prefix the message of an `UnreadableError` from the block with `path`."""
    try:
        yield
    except UnreadableError as error:
        raise UnreadableError(error.reason, f"{path}: {error}") from error


def check_size(size: int) -> None:
    """Raise `UnreadableError` if `size`, in bytes, exceeds `limits.MAX_FILE_BYTES`."""
    if size > limits.MAX_FILE_BYTES:
        raise UnreadableError("too_large", f"The file is over the limit of {limits.MAX_FILE_BYTES // limits.MIB} MiB.")


def check_pixels(width: int, height: int) -> None:
    """Raise `UnreadableError` if the pixel count exceeds `limits.MAX_PIXELS`."""
    if width * height > limits.MAX_PIXELS:
        raise UnreadableError("too_large", f"The picture is over the limit of {limits.MAX_PIXELS // 10**6} megapixels.")


def make_truncated_error() -> UnreadableError:
    """Return the error for a file that ends early."""
    return UnreadableError("truncated", "The file is cut off: part of the picture is missing.")


def make_unrecognised_error(content: bytes) -> UnreadableError:
    """Return the error for `content` that has no supported format."""
    if not content:
        return UnreadableError("empty", "The file is empty.")
    return UnreadableError("unsupported", "The file is not a JPEG, PNG, TIFF, BMP, WebP, JPEG 2000 or DICOM picture.")
