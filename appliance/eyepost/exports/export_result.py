"""The outcome of an export. The daemon imports this without the formats and the ZIP libraries."""

from pathlib import Path
from typing import NamedTuple


class ExportResult(NamedTuple):
    directory: Path
    visit_count: int
    photo_count: int
    missing_count: int  # requested photo files that are no longer on the device
    is_recorded: bool  # False if the store could not be written; unmarked results are exported again
