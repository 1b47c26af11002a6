"""Find dates and timestamps in file names and tag values."""

import re
from contextlib import suppress
from datetime import date

_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_HOUR, _MINUTE = r"(?:[01]\d|2[0-3])", r"[0-5]\d"
_YEAR_FIRST = rf"{_YEAR}(?P<separator>[-._:]?){_MONTH}(?P=separator){_DAY}"
_YEAR_LAST = rf"{_DAY}(?P<last_separator>[-._]?){_DAY}(?P=last_separator){_YEAR}"
_TIME = rf"(?:[T_ -]| at )?{_HOUR}(?:[-._:]?{_MINUTE}[-._:]?{_MINUTE}(?:\.?\d{{3}})?|[-.:h]{_MINUTE})Z?"
TIMESTAMP = re.compile(
    rf"(?<![^\W_])(?:(?P<date>{_YEAR_FIRST}|{_YEAR_LAST})(?P<time>{_TIME})?"
    rf"|\d\d{_MONTH}{_DAY}[_-]{_HOUR}{_MINUTE}{_MINUTE})(?![^\W_])"  # YYMMDD or DDMMYY: no date is read from it
)


def parse_dates(text: str | None) -> tuple[date, ...]:
    """Return the valid readings of the date that starts `text`: year first, or else day first then month first."""
    digits = re.sub(r"\D", "", text or "")[:8]
    if len(digits) < 8:
        return ()
    if digits.startswith(("19", "20")) and (year_first := _make_dates((digits[:4], digits[4:6], digits[6:]))):
        return year_first
    return _make_dates((digits[4:], digits[2:4], digits[:2]), (digits[4:], digits[:2], digits[2:4]))


def _make_dates(*readings: tuple[str, str, str]) -> tuple[date, ...]:
    dates = []
    for reading in readings:
        with suppress(ValueError):
            dates.append(date(*map(int, reading)))
    return tuple(value for value in dict.fromkeys(dates) if 1900 <= value.year < 2100)
