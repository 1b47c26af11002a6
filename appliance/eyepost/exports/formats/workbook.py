"""The tables as an xlsx workbook, in which an ID such as `007` is typed as text.

The XML is written here because XlsxWriter and openpyxl either hold every cell in memory or spool each sheet,
unencrypted, to a temporary file, which also fails on a full disk.
"""

import itertools
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

import msgspec

from eyepost.exports.formats.tables import TableSelector
from eyepost.exports.rows import Records

_MAX_SHEET_ROW_COUNT = 1_048_575  # Excel's limit, less the header; a longer table continues on another sheet
_XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN, _RELATIONSHIPS = f"{_SCHEMAS}/spreadsheetml/2006/main", f"{_SCHEMAS}/officeDocument/2006/relationships"
_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.{}+xml"
_STYLES = (  # cell format 1 is bold
    f'<styleSheet xmlns="{_MAIN}"><fonts count="2"><font><sz val="11"/><name val="Calibri"/></font>'
    '<font><b/><sz val="11"/><name val="Calibri"/></font></fonts><fills count="2"><fill><patternFill '
    'patternType="none"/></fill><fill><patternFill patternType="gray125"/></fill></fills><borders count="1">'
    '<border/></borders><cellStyleXfs count="1"><xf/></cellStyleXfs><cellXfs count="2"><xf xfId="0"/>'
    '<xf fontId="1" xfId="0" applyFont="1"/></cellXfs><cellStyles count="1">'
    '<cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
)
_SHEET_START = (
    f'{_XML_DECLARATION}<worksheet xmlns="{_MAIN}"><sheetViews><sheetView workbookViewId="0"><pane ySplit="1" '
    'topLeftCell="A2" activePane="bottomLeft" state="frozen"/></sheetView></sheetViews>'
    '<cols><col min="1" max="{column_count}" width="16" customWidth="1"/></cols><sheetData>'
)
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_NEEDS_ESCAPE = re.compile(r"[&<>\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(tables: Mapping[str, TableSelector], records: Records, file: IO[bytes]) -> None:
    sheet_names: list[str] = []
    with zipfile.ZipFile(file, "w") as package:
        for name, select_table in tables.items():
            table = select_table(records)
            rows = map(msgspec.structs.astuple, table)
            for index in range(max(1, -(-len(table) // _MAX_SHEET_ROW_COUNT))):
                sheet_names.append(f"{name} {index + 1}" if index else name)
                with _open_part(package, f"xl/worksheets/sheet{len(sheet_names)}.xml") as sheet:
                    header = table.row_type.__struct_encode_fields__
                    _write_sheet(header, itertools.islice(rows, _MAX_SHEET_ROW_COUNT), sheet)
        for path, xml in _make_index_parts(sheet_names).items():
            with _open_part(package, path) as part:
                part.write((_XML_DECLARATION + xml).encode())


def _open_part(package: zipfile.ZipFile, path: str) -> IO[bytes]:
    member = zipfile.ZipInfo(path)  # undated: a ZIP cannot hold the 1970 of an unset clock
    member.compress_type = zipfile.ZIP_DEFLATED
    return package.open(member, "w")


def _write_sheet(header: Sequence[str], rows: Iterable[Sequence[object]], file: IO[bytes]) -> None:
    header_cells = "".join(f'<c s="1" t="inlineStr"><is><t>{name}</t></is></c>' for name in header)
    file.write(f"{_SHEET_START.format(column_count=len(header))}<row>{header_cells}</row>".encode())
    for batch in itertools.batched(rows, 200):
        file.write("".join(f"<row>{''.join(map(_format_cell, row))}</row>" for row in batch).encode())
    file.write(b"</sheetData></worksheet>")


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        text = _NEEDS_ESCAPE.sub(lambda match: _ENTITIES.get(match[0]) or f"_x{ord(match[0]):04X}_", value)
        return f'<c t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'
    if isinstance(value, bool):
        return f'<c t="b"><v>{value:d}</v></c>'
    return "<c/>" if value is None else f"<c><v>{value}</v></c>"


def _make_index_parts(sheet_names: Sequence[str]) -> dict[str, str]:
    """Return the XML of the parts that list the sheets, by path."""
    parts = [(f"worksheets/sheet{number}.xml", "worksheet") for number in range(1, len(sheet_names) + 1)]
    parts.append(("styles.xml", "styles"))
    overrides = "".join(
        f'<Override PartName="/xl/{path}" ContentType="{_CONTENT_TYPE.format(kind)}"/>'
        for path, kind in (*parts, ("workbook.xml", "sheet.main"))
    )
    sheets = "".join(
        f'<sheet name="{name}" sheetId="{number}" r:id="rId{number}"/>' for number, name in enumerate(sheet_names, 1)
    )
    return {
        "[Content_Types].xml": f'<Types xmlns="{_SCHEMAS}/package/2006/content-types"><Default Extension="rels" '
        f'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>{overrides}</Types>',
        "_rels/.rels": _format_relationships([("xl/workbook.xml", "officeDocument")]),
        "xl/_rels/workbook.xml.rels": _format_relationships(parts),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_RELATIONSHIPS}">'
        f"<bookViews><workbookView/></bookViews><sheets>{sheets}</sheets></workbook>",
        "xl/styles.xml": _STYLES,
    }


def _format_relationships(targets: Sequence[tuple[str, str]]) -> str:
    entries = "".join(
        f'<Relationship Id="rId{number}" Type="{_RELATIONSHIPS}/{kind}" Target="{path}"/>'
        for number, (path, kind) in enumerate(targets, 1)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{entries}</Relationships>'
