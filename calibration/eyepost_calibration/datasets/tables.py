"""Parse CSV (comma, semicolon, tab or bar delimited) and xlsx tables, which may have title and blank rows."""

import csv
import io
import itertools
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from eyepost import limits
from eyepost.errors import EyepostError

log = logging.getLogger(__name__)

Rows = Iterator[tuple[int, list[str]]]
_MAX_HEADER_ROW = 50


class TableRow(NamedTuple):
    sheet: str | None  # None in a CSV file
    number: int  # 1-based, within its sheet
    cells: dict[str, str]  # by column name

    @property
    def location(self) -> str:
        return f"row {self.number}" if self.sheet is None else f"sheet '{self.sheet}', row {self.number}"


def read_table(path: Path, aliases: Mapping[str, str], required_column: str) -> list[TableRow]:
    """Return the data rows of a CSV file, or of every sheet of a workbook; `aliases` maps headers to column names.

    A header is the row, among the first `_MAX_HEADER_ROW` of a sheet or under any delimiter, that has `required_column`
    and the most known columns. Blank rows and repeated headers are skipped. A sheet with no header is logged.
    """
    if path.stat().st_size > limits.MAX_TABLE_BYTES:
        raise _make_size_error(path)
    content = path.read_bytes()

    def normalize_column_name(cell: str) -> str:
        name = re.sub(r"[\W_]+", "_", cell.lower()).strip("_")
        return aliases.get(name, name)

    def find_best_header(variants: Iterable[Rows]) -> tuple[int, list[str], Rows] | None:
        known_columns = set(aliases.values())
        matches = (_find_header(rows, normalize_column_name, required_column, known_columns) for rows in variants)
        return max(filter(None, matches), key=lambda match: match[0], default=None)

    table: list[TableRow] = []
    try:
        sheets: dict[str | None, Iterable[Rows]] = (
            {title: [rows] for title, rows in _parse_xlsx_sheets(path, content).items()}
            if content.startswith(b"PK")
            else {None: _parse_csv_variants(path, content)}
        )
        matches = {sheet: find_best_header(variants) for sheet, variants in sheets.items()}
        if not any(matches.values()):
            raise EyepostError(f"{path} has no header row with a column '{required_column}'.")
        row_count = 0
        for sheet, match in matches.items():
            if match is None:
                log.warning("%s: sheet '%s' is skipped: it has no column '%s'.", path, sheet, required_column)
                continue
            _, header, rows = match
            if duplicates := [name for name in header if name and header.count(name) > 1]:
                source = path if sheet is None else f"{path}, sheet '{sheet}',"
                raise EyepostError(f"{source} has two columns that both mean '{duplicates[0]}'. Rename or remove one.")
            for row_number, cells in rows:
                if (row_count := row_count + 1) >= limits.MAX_TABLE_ROWS:  # the header is one more
                    raise _make_size_error(path)
                row = TableRow(sheet, row_number, {n: cell for n, cell in zip(header, cells, strict=False) if n})
                if any(cells[len(header) :]):
                    raise EyepostError(
                        f"{path}, {row.location}: more cells than columns. Is there a separator inside a value?"
                    )
                if any(cells) and normalize_column_name(row.cells.get(required_column, "")) != required_column:
                    table.append(row)
    except csv.Error as error:
        raise EyepostError(f"{path} is not a well-formed CSV file: {error}.") from error
    return table


def _find_header(
    rows: Rows, normalize_column_name: Callable[[str], str], required_column: str, known_columns: set[str]
) -> tuple[int, list[str], Rows] | None:
    leading_rows = list(itertools.islice(rows, _MAX_HEADER_ROW))
    headers = [[normalize_column_name(cell) for cell in cells] for _, cells in leading_rows]
    scores = [len(known_columns.intersection(header)) * (required_column in header) for header in headers]
    if not any(scores):
        return None
    header_index = scores.index(max(scores))
    return scores[header_index], headers[header_index], itertools.chain(leading_rows[header_index + 1 :], rows)


def _parse_csv_variants(path: Path, content: bytes) -> Iterable[Rows]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise EyepostError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as xlsx.") from error
    for delimiter in ",;\t|":
        yield _number_rows(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))


def _parse_xlsx_sheets(path: Path, content: bytes) -> dict[str, Rows]:
    """Return the rows of each non-empty sheet, by title."""
    import openpyxl

    try:
        if (
            sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
            > 4 * limits.MAX_TABLE_BYTES
        ):
            raise _make_size_error(path)
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
        raise EyepostError(f"{path} is damaged, or is not an xlsx workbook.") from error
    return {
        sheet.title: _number_rows(sheet.iter_rows(values_only=True))
        for sheet in workbook.worksheets
        if next(sheet.iter_rows(), None) is not None
    }


def _number_rows(rows: Iterable[Iterable[object]]) -> Rows:
    for row_number, cells in enumerate(rows, 1):
        yield row_number, ["" if cell is None else str(cell).strip() for cell in cells]


def _make_size_error(path: Path) -> EyepostError:
    return EyepostError(
        f"{path} is over the limit of {limits.MAX_TABLE_ROWS:,} rows or {limits.MAX_TABLE_BYTES // limits.MIB} MiB."
    )
