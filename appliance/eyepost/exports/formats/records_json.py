"""`records.json`: an export's exact rows, which `merge` reads."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import ijson
import msgspec

from eyepost import limits
from eyepost.exports.archive import ArchiveReader
from eyepost.exports.row_buffer import RowBuffer
from eyepost.exports.rows import PhotoRow, Records, VisitRow

FILE_NAME = "records.json"
_MAX_FILE_BYTES = 4 * limits.MAX_TABLE_BYTES


def write_records(records: Records, file: IO[bytes]) -> None:
    file.write(b'{"visits":')
    write_json_array(records.visits, file)
    file.write(b',"photos":')
    write_json_array(records.photos, file)
    file.write(b',"drift":%b}' % msgspec.json.encode(records.drift))


def write_json_array(items: Iterable[object], file: IO[bytes]) -> None:
    file.write(b"[")
    for index, item in enumerate(items):
        file.write(b"," * bool(index) + msgspec.json.encode(item))
    file.write(b"]")


def read_records(archive: ArchiveReader) -> Records:
    """Verify and parse the rows of the export `archive`. Raises `ArchiveError` if they are damaged."""
    archive.copy_member(FILE_NAME, None, _MAX_FILE_BYTES)
    return Records(
        RowBuffer(VisitRow, _iterate_items(archive, "visits.item", VisitRow)),
        RowBuffer(PhotoRow, _iterate_items(archive, "photos.item", PhotoRow)),
        dict(*_iterate_items(archive, "drift", dict[str, list[str]])),
    )


def _iterate_items(archive: ArchiveReader, prefix: str, item_type: Any) -> Iterator[Any]:
    with archive.open_member(FILE_NAME) as file:
        try:
            for item in ijson.items(file, prefix, use_float=True):
                yield msgspec.convert(item, item_type)
        except ijson.JSONError:
            raise ValueError(f"{FILE_NAME} is not valid JSON") from None
