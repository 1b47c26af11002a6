"""Rows held compressed in memory. Temporary files would fail on a full disk, and would not be encrypted."""

import heapq
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

_BLOCK_ROW_COUNT = 200
_SORT_RUN_ROW_COUNT = 5000


class RowBuffer[Row]:
    """An append-only sequence of `row_type`, which msgspec must be able to encode. It can be iterated repeatedly."""

    def __init__(self, row_type: Any, rows: Iterable[Row] = ()) -> None:
        self.row_type = row_type
        self._decoder = msgspec.msgpack.Decoder(list[row_type])
        self._blocks: list[bytes] = []
        self._open_block: list[Row] = []
        for row in rows:
            self.append(row)

    def append(self, row: Row) -> None:
        self._open_block.append(row)
        if len(self._open_block) == _BLOCK_ROW_COUNT:
            self._blocks.append(zlib.compress(msgspec.msgpack.encode(self._open_block), 3))
            self._open_block = []

    def __len__(self) -> int:
        return len(self._blocks) * _BLOCK_ROW_COUNT + len(self._open_block)

    def __iter__(self) -> Iterator[Row]:
        for block in self._blocks:
            yield from self._decoder.decode(zlib.decompress(block))
        yield from self._open_block


def sort_rows[Row](row_type: Any, rows: Iterable[Row], key: Callable[[Row], Any]) -> RowBuffer[Row]:
    """Return `rows` in a stable order by `key`. A merge sort of compressed runs, so few rows are decoded at a time."""
    runs = [RowBuffer(row_type, sorted(run, key=key)) for run in itertools.batched(rows, _SORT_RUN_ROW_COUNT)]
    return RowBuffer(row_type, heapq.merge(*runs, key=key))
