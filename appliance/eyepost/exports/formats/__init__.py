"""The registry of file formats that `usb-export` and `merge` write. To add one, list it in `FORMATS`."""

from collections.abc import Sequence
from functools import partial
from typing import IO, Literal, NamedTuple, Protocol

from eyepost.exports.formats import fhir, records_json, summary, tables, workbook
from eyepost.exports.rows import Records

Operation = Literal["export", "merge"]


class FormatWriter(Protocol):
    def __call__(self, records: Records, file: IO[bytes], /) -> None:
        """Stream `records` to `file`, which may not be seekable. It must use no temporary file."""


class ExportFormat(NamedTuple):
    file_name: str
    write_file: FormatWriter
    operations: Sequence[Operation] = ("export", "merge")


FORMATS = (
    ExportFormat("summary.html", summary.write_summary),
    *(ExportFormat(f"{name}.csv", partial(tables.write_csv, name)) for name in tables.ROW_TABLES),
    *(ExportFormat(f"{name}.csv", partial(tables.write_csv, name), ["merge"]) for name in tables.DERIVED_TABLES),
    ExportFormat("results.xlsx", partial(workbook.write_workbook, tables.ROW_TABLES), ["export"]),
    ExportFormat("results.xlsx", partial(workbook.write_workbook, tables.TABLES), ["merge"]),
    ExportFormat("fhir.json", fhir.write_fhir, ["export"]),
    ExportFormat(records_json.FILE_NAME, records_json.write_records, ["export"]),
)


def list_formats(operation: Operation) -> list[ExportFormat]:
    return [export_format for export_format in FORMATS if operation in export_format.operations]
