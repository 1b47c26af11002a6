"""Detect new and changed files without inotify, at a cost per poll that does not grow with the tree."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import NamedTuple

_DIRECTORIES_PER_POLL = 40
_ENTRIES_PER_POLL = 60
_MAX_LISTING_DUTY_CYCLE = 0.05  # the fraction of time spent listing any one directory
_MTIME_RESOLUTION_SECONDS = 2.5  # on FAT and some shares, a second change this soon leaves the mtime unchanged
_SYSTEM_DIRECTORIES = {"$recycle.bin", "#recycle", "@eadir", "system volume information"}


class _DirectoryState(NamedTuple):
    mtime_ns: int | None
    unchanged_since: float
    next_listing_at: float


def is_excluded_directory(name: str) -> bool:
    """Return whether the path component `name` is a hidden directory, a recycle bin or a thumbnail cache."""
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES


class DirectoryPoller:
    """Paths are strings, relative to `root`. Traversal is iterative, so the tree may have any depth.

    `on_progress` is called for each directory entry, so that a long listing can be told from a hung one.
    """

    def __init__(self, root: Path, known_paths: Container[str], on_progress: Callable[[], None] = lambda: None) -> None:
        self._root, self._known_paths, self._on_progress = root, known_paths, on_progress
        self._directories: dict[str, _DirectoryState] = {}
        self._round_robin: deque[str] = deque()
        self._recently_changed: deque[str] = deque(maxlen=4)  # checked on every poll
        self._sweep: Iterator[str | None] = iter(())
        self.sweep_count = 0
        self.listing_interval_seconds = 0.0  # of the directory that last had new entries
        self.unreadable_directories: frozenset[str] = frozenset()

    def list_all_files(self) -> list[str]:
        """Return every file that is not in `known_paths`. Call it once, before `poll_changes`."""
        return list(self._scan_tree(""))

    def poll_changes(self) -> Iterator[str]:
        """Yield unknown files in changed directories, then the next few of all files, which may be overwritten."""
        self._round_robin.rotate(_DIRECTORIES_PER_POLL)
        for directory in {"", *self._recently_changed, *itertools.islice(self._round_robin, _DIRECTORIES_PER_POLL)}:
            yield from self._scan_tree(directory)
        entries = list(itertools.islice(self._sweep, _ENTRIES_PER_POLL))
        if len(entries) < _ENTRIES_PER_POLL:
            self._sweep = self._walk_tree()
            self.sweep_count += 1
            entries = entries or list(itertools.islice(self._sweep, _ENTRIES_PER_POLL))
        yield from filter(None, entries)

    def _scan_tree(self, top_directory: str) -> Iterator[str]:
        """Yield the unknown files in `top_directory` and in its new subdirectories."""
        stack = [top_directory]
        while stack:
            for path, is_directory in self._list_new_entries(stack.pop()):
                if is_directory:
                    stack.append(path)
                else:
                    yield path

    def _list_new_entries(self, directory: str) -> list[tuple[str, bool]]:
        now, previous = time.monotonic(), self._directories.get(directory)
        if previous and now < previous.next_listing_at:
            return []
        try:
            mtime_ns: int | None = os.stat(f"{self._root}/{directory}/.").st_mtime_ns  # noqa: PTH116  "." needs search permission
            is_unchanged = previous is not None and mtime_ns == previous.mtime_ns
            if (
                previous
                and is_unchanged
                and previous.next_listing_at > previous.unchanged_since + _MTIME_RESOLUTION_SECONDS
            ):
                return []
            entries = [
                (path, is_directory)
                for path, is_directory in self._iterate_entries(directory)
                if (path not in self._directories if is_directory else path not in self._known_paths)
            ]
            self.unreadable_directories -= {directory}
        except (FileNotFoundError, NotADirectoryError):
            self.unreadable_directories -= {directory}
            if self._directories.pop(directory, None):
                self._round_robin.remove(directory)
            return []
        except OSError:
            mtime_ns, is_unchanged, entries = None, False, []
            if directory != "lost+found":  # only root may read it, on every ext4 volume
                self.unreadable_directories |= {directory}
        if previous is None:
            self._round_robin.append(directory)
        elif entries and not is_unchanged and directory not in self._recently_changed:
            self._recently_changed.append(directory)
        interval_seconds = (time.monotonic() - now) / _MAX_LISTING_DUTY_CYCLE
        unchanged_since = previous.unchanged_since if previous and is_unchanged else now
        self._directories[directory] = _DirectoryState(mtime_ns, unchanged_since, now + interval_seconds)
        if entries:
            self.listing_interval_seconds = interval_seconds
        return entries

    def _walk_tree(self) -> Iterator[str | None]:
        """Yield every file, and None for each directory so that directories also count towards a poll's budget."""
        stack = [""]
        while stack:
            yield None
            if (directory := stack.pop()) in self.unreadable_directories:
                continue
            try:
                for path, is_directory in self._iterate_entries(directory):
                    if is_directory:
                        stack.append(path)
                    else:
                        yield path
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # chmod leaves the mtime unchanged, so force `_list_new_entries` to list it
                if directory not in self._directories:
                    self._round_robin.append(directory)
                self._directories[directory] = _DirectoryState(None, 0, 0)

    def _iterate_entries(self, directory: str) -> Iterator[tuple[str, bool]]:
        prefix = f"{directory}/" if directory else ""
        with os.scandir(f"{self._root}/{directory}") as entries:
            for entry in entries:
                self._on_progress()
                is_directory = entry.is_dir(follow_symlinks=False)
                if not (is_directory and is_excluded_directory(entry.name)):
                    yield prefix + entry.name, is_directory
