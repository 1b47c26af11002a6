"""Find photo files, and grade them in parallel."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from eyepost.errors import UnreadableError
from eyepost.imaging import formats
from eyepost.inference.backends.cpu import get_core_count
from eyepost.inference.screener import Screener
from eyepost.result import Result

_MAX_SERIAL_FILE_COUNT = 32  # above this, one photo per core is faster than all cores on each photo


def find_photos(paths: Iterable[str]) -> list[str]:
    """Return the files in `paths`, and the photos under its directories, identified by suffix or content."""
    files = []
    for path in paths:
        if not Path(path).is_dir():
            files.append(path)
            continue
        # A directory that cannot be listed is reported like a file that cannot be read.
        for directory, subdirectories, names in os.walk(path, onerror=lambda error: files.append(error.filename)):
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            candidates = (os.path.join(directory, name) for name in sorted(names))  # noqa: PTH118
            files.extend(filter(_is_photo, candidates))
    return files


def grade_files(
    files: Sequence[str],
    bundle: Path | None = None,
    backend: str = "auto",
    threads: int | None = None,
    grade_all: bool = False,
) -> Iterator[Result]:
    """Yield one result for each of `files`, in order."""
    worker_count = (threads or get_core_count()) if len(files) > _MAX_SERIAL_FILE_COUNT else 1
    with Screener(bundle, backend, 1 if worker_count > 1 else threads) as screener:
        yield from parallel_map(lambda file: screener.grade(file, grade_all), files, worker_count)


def parallel_map[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], worker_count: int | None = None
) -> Iterator[Value]:
    """`map` over threads, in order, with only a few items in flight, so that memory stays flat."""
    worker_count = worker_count or get_core_count()
    if worker_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(worker_count) as executor:
        futures: deque[Future[Value]] = deque()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > 2 * worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _is_photo(name: str) -> bool:
    path = Path(name)
    if formats.has_photo_suffix(name):
        return True
    try:
        is_skipped = path.name.startswith(".") or path.name.upper() == "DICOMDIR" or not path.is_file()
        return not is_skipped and formats.detect_format(formats.read_head(path)) not in (None, "zip")
    except UnreadableError:
        return True
