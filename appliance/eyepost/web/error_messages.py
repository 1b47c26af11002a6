"""Localize errors. A message that is not in the catalogue appears only on the English page."""

import errno
import re

from eyepost.bundle.archive import BundleError
from eyepost.errors import EyepostError, UnreadableError
from eyepost.exports.usb_drives import UsbDriveError
from eyepost.i18n import messages
from eyepost.i18n.messages import N_
from eyepost.store.database import StoreError
from eyepost.web.context import _, get_language

UNEXPECTED_ERROR = N_("Something went wrong. Nothing that was stored is lost.")
_DRIVE_ERROR = N_("The stick could not be read or written. Plug it in again, or try another one.")
_WRITE_PROTECTED = N_("The stick is write-protected. Try another one.")
_OS_ERRORS = {
    errno.ENOSPC: N_("There is not enough free space."),
    errno.EROFS: _WRITE_PROTECTED,
    errno.EACCES: _WRITE_PROTECTED,
}
# The first entry whose type matches, and whose pattern is found in the English message, replaces that message.
_SUMMARIES = (
    (BundleError, "does not run", N_("The model does not run on this device.")),
    (BundleError, "no previous", N_("There is no previous model to go back to.")),
    (BundleError, "unsigned|does not trust", N_("The model is not signed by anyone that this device trusts.")),
    (BundleError, "too new", N_("The model needs a newer Eyepost.")),
    (BundleError, "size limit", N_("The file is too large.")),
    (BundleError, "", N_("The model file is damaged or was changed. Ask the programme lead for a new copy.")),
    (StoreError, "", N_("The disk failed, so this was not stored. Try again, then call support.")),
    (UsbDriveError, "", _DRIVE_ERROR),
)


def localize_message(message: str, fallback: str = N_("The English page has the technical details.")) -> str:
    """Translate `message`; if the catalogue lacks it, translate `fallback` instead."""
    return _(message) if get_language() == "en" or _(message) != message else _(fallback)


def localize_error(error: Exception) -> str:
    """Return the text for an error of a request or a job. An `OSError` is attributed to the USB drive."""
    if isinstance(error, OSError):
        summary = _(_OS_ERRORS.get(error.errno or 0, _DRIVE_ERROR))
        return f"{summary} ({error.strerror})" if get_language() == "en" and error.strerror else summary
    if isinstance(error, UnreadableError):
        return localize_message(str(error), messages.REASONS[error.reason][0])
    if not isinstance(error, EyepostError):
        return _(UNEXPECTED_ERROR)
    summaries = (
        text for kind, pattern, text in _SUMMARIES if isinstance(error, kind) and re.search(pattern, str(error))
    )
    return localize_message(str(error), next(summaries, UNEXPECTED_ERROR))
