"""Which passphrases are accepted."""

from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_

_MIN_LENGTH = 12
_MAX_ZIP_LENGTH = 99  # 7-Zip's limit for AES in a ZIP
NOT_PORTABLE_WARNING = N_(
    "7-Zip may not open files made with this device's passphrase. Ask the programme lead to set a new one."
)


def check_min_length(passphrase: str) -> str:
    """Return `passphrase`, or raise `EyepostError` if it is too short."""
    if len(passphrase) < _MIN_LENGTH:
        raise EyepostError(N_("A passphrase needs at least 12 characters. Four words will do."))
    return passphrase


def is_portable(passphrase: str) -> bool:
    """Return whether 7-Zip accepts `passphrase` on every system. On Windows it encodes non-ASCII by code page."""
    return len(passphrase) <= _MAX_ZIP_LENGTH and passphrase.isascii() and passphrase.isprintable()


def check_archive_passphrase(passphrase: str) -> str:
    """Return `passphrase`, or raise `EyepostError` if it is too short or not portable."""
    if not is_portable(check_min_length(passphrase)):
        raise EyepostError(
            N_(
                "Use at most 99 English letters, digits, spaces and punctuation marks, with no accents or ñ. "
                "Otherwise 7-Zip cannot open the files on every computer."
            )
        )
    return passphrase
