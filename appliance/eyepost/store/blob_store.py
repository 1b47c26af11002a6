"""Content-addressed storage of the original photo files."""

import hashlib
from pathlib import Path

from eyepost import atomic_io
from eyepost.imaging import formats

DIRECTORY_NAME = "photos"


def store_blob(data_directory: Path, content: bytes) -> str:
    """Write and fsync `content`. Returns its path relative to `data_directory`."""
    digest, file_format = hashlib.sha256(content).hexdigest(), formats.detect_format(content)
    blob_path = f"{DIRECTORY_NAME}/{digest[:2]}/{digest}{formats.SUFFIXES[file_format] if file_format else '.bin'}"
    atomic_io.write_atomic(data_directory / blob_path, content)
    return blob_path


def remove_partial_files(data_directory: Path) -> None:
    """Delete temporary files left by a power failure. None of them was acknowledged to its sender."""
    for path in (data_directory / DIRECTORY_NAME).glob(f"*/.*{atomic_io.PARTIAL_SUFFIX}"):
        path.unlink()
