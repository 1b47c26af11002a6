"""Render a patient's result slip as ESC/POS commands."""

import logging
import textwrap
import unicodedata
from functools import cache, lru_cache

from PIL import Image, ImageDraw, ImageFont

from eyepost.config import Config, SerialConfig
from eyepost.i18n import messages
from eyepost.i18n.message_formatting import format_eye_result, format_next_step
from eyepost.i18n.translation import get_translator
from eyepost.result import EYES
from eyepost.store.records import Visit

log = logging.getLogger(__name__)

# ESC @ resets. FS . leaves the Chinese character mode in which many printers start. ESC t 2 selects code page 850.
_INITIALIZE = b"\x1b@\x1c.\x1bt\x02"
_BOLD, _PLAIN = b"\x1bE\x01", b"\x1bE\x00"
_FEED_AND_CUT = b"\n\n\n\x1dVB\x00"
_DOTS_PER_CHARACTER, _LINE_DOTS, _BASELINE_DOTS, _FONT_SIZE = 12, 32, 23, 20
_NONCHARACTER = "\U0010ffff"  # every font draws its missing-glyph box for this


def render_slip(visit: Visit, config: Config) -> bytes:
    """Return the commands that print the result of `visit` in the site's language."""
    _ = get_translator(config.site.language)

    def encode_text(*paragraphs: str) -> bytes:
        return b"".join(_encode_paragraph(paragraph, config.serial) for paragraph in paragraphs)

    day = visit.day if visit.has_valid_day else ""
    outcome = _BOLD + encode_text(_(messages.OUTCOMES[visit.state.outcome])) + _PLAIN
    eyes = [f"{_(messages.EYES[eye])}: {format_eye_result(visit.state.get_eye_state(eye), _)}" for eye in EYES]
    sections = [
        encode_text(config.site.name or "Eyepost", day, f"{_('Patient')}: {visit.patient}"),
        outcome + encode_text(format_next_step(visit, config, _)),
        encode_text(*eyes),
        encode_text(_(messages.DISCLAIMER)),
    ]
    return _INITIALIZE + b"\n".join(sections) + _FEED_AND_CUT


@lru_cache(maxsize=4096)
def _find_font(character: str, preferred_font: str) -> ImageFont.FreeTypeFont | None:
    """Return `preferred_font` if it has a glyph for `character`, else a Noto Sans font that has, else None."""
    script = unicodedata.name(character, "").partition(" ")[0].title()
    for font in filter(
        None, map(_load_font, (preferred_font, f"NotoSans{script}-Regular.ttf", "NotoSans-Regular.ttf"))
    ):
        if _render_glyph(font, character) != _render_glyph(font, _NONCHARACTER):
            return font
    return None


def _render_glyph(font: ImageFont.FreeTypeFont, character: str) -> bytes:
    """Use the basic layout, because shaping adds a dotted circle to a lone combining mark, even a missing one."""
    image = Image.new("L", (2 * _LINE_DOTS, 2 * _LINE_DOTS))
    basic_font = font.font_variant(layout_engine=ImageFont.Layout.BASIC)
    ImageDraw.Draw(image).text((_LINE_DOTS, _LINE_DOTS), character, 255, basic_font, anchor="ls")
    return image.tobytes()


@cache
def _load_font(name: str) -> ImageFont.FreeTypeFont | None:
    try:
        return ImageFont.truetype(name, _FONT_SIZE)
    except OSError:
        return None


def _encode_paragraph(text: str, settings: SerialConfig) -> bytes:
    text = "".join(character if character.isprintable() else " " for character in text)  # text is never a command
    printable = "".join(_escape_if_unprintable(character, settings.printer_font) for character in text)
    if printable != text:
        log.warning(
            "A slip has characters that no installed font covers. Install fonts-noto-core, or set printer_font."
        )
    lines = textwrap.wrap(printable, settings.printer_dots // _DOTS_PER_CHARACTER)
    return b"".join(_encode_line(line, settings) for line in lines)


def _escape_if_unprintable(character: str, preferred_font: str) -> str:
    """An escape such as \\u4e2d keeps two IDs distinct, which missing-glyph boxes do not."""
    is_printable = character.encode("cp850", "ignore") or _find_font(character, preferred_font)
    return character if is_printable else character.encode("ascii", "backslashreplace").decode()


def _encode_line(text: str, settings: SerialConfig) -> bytes:
    """Encode `text` in code page 850 if that has every character, and otherwise as a raster image."""
    try:
        return text.encode("cp850") + b"\n"
    except UnicodeEncodeError:
        pass
    runs, dots = _split_by_font(text, settings.printer_font), settings.printer_dots
    image = Image.new("L", (max(dots, round(sum(font.getlength(run) for font, run in runs))), _LINE_DOTS))
    left = 0.0
    for font, run in runs:
        ImageDraw.Draw(image).text((left, _BASELINE_DOTS), run, 255, font, anchor="ls")
        left += font.getlength(run)
    raster = image.resize((dots, _LINE_DOTS)).convert("1", dither=Image.Dither.NONE).tobytes()
    return b"\x1dv0\x00" + (dots // 8).to_bytes(2, "little") + _LINE_DOTS.to_bytes(2, "little") + raster


def _split_by_font(text: str, preferred_font: str) -> list[tuple[ImageFont.FreeTypeFont, str]]:
    """Return runs of `text` with their fonts. A space continues the run before it."""
    runs: list[tuple[ImageFont.FreeTypeFont, str]] = []
    for character in text:
        if (font := _find_font(character, preferred_font)) is None:  # it is in code page 850, but in no font
            font = runs[-1][0] if runs else next(filter(None, (_find_font(other, preferred_font) for other in text)))
        if runs and (character == " " or font is runs[-1][0]):
            runs[-1] = (runs[-1][0], runs[-1][1] + character)
        else:
            runs.append((font, character))
    return runs
