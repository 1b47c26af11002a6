"""The gettext catalogues. They are read as `.po` files, so a translation needs no build step."""

import io
from collections.abc import Callable
from functools import cache
from gettext import GNUTranslations
from pathlib import Path

Translate = Callable[[str], str]

LANGUAGES = {"en": "English", "es": "Español"}
CATALOGUE_DIRECTORY = Path(__file__).with_name("locales")


@cache
def get_translator(language: str) -> Translate:
    """Return the gettext function for `language`, a key of `LANGUAGES`. An unknown message ID is returned as is."""
    if language == "en":
        return str
    from babel.messages import mofile, pofile

    with (CATALOGUE_DIRECTORY / f"{language}.po").open("rb") as source:
        mofile.write_mo(compiled := io.BytesIO(), pofile.read_po(source))
    return GNUTranslations(io.BytesIO(compiled.getvalue())).gettext
