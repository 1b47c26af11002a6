"""The tables, and their CSV form."""

import codecs
import csv
from collections.abc import Callable
from typing import IO, Any

import msgspec

from eyepost.exports.formats.summary import list_recalls, list_referrals, summarize_sites
from eyepost.exports.row_buffer import RowBuffer
from eyepost.exports.rows import Records

type TableSelector = Callable[[Records], RowBuffer[Any]]

ROW_TABLES: dict[str, TableSelector] = {
    "visits": lambda records: records.visits,
    "photos": lambda records: records.photos,
}
DERIVED_TABLES: dict[str, TableSelector] = {
    "referrals": list_referrals,
    "recalls": list_recalls,
    "posts": summarize_sites,
}
TABLES = DERIVED_TABLES | ROW_TABLES
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def write_csv(table_name: str, records: Records, file: IO[bytes]) -> None:
    """Write UTF-8 with the byte order mark that Excel needs. Text that would run as a formula gets a leading `'`."""
    rows, text_file = TABLES[table_name](records), codecs.getwriter("utf-8-sig")(file)
    csv.writer(text_file).writerow(rows.row_type.__struct_encode_fields__)
    writer = csv.writer(text_file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_cell, msgspec.structs.astuple(row)) for row in rows)


def _escape_cell(value: object) -> object:
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return int(value) if isinstance(value, bool) else value
