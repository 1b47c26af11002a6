"""Whether a file that a camera may still be writing is complete."""

from eyepost.imaging import formats
from eyepost.imaging.truncation import is_complete


def check_complete(content: bytes) -> None:
    """Raise the `UnreadableError` that applies if `content` is the whole file."""
    file_format = formats.detect_format(content)
    if file_format is None:
        raise formats.make_unrecognised_error(content)
    if file_format == "dicom":  # parsing its tags has already checked the pixel data's length
        return
    if not is_complete(content, file_format):
        raise formats.make_truncated_error()
