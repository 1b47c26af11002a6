"""Watch the inbox: inotify for low latency, and polling for what inotify misses. Its files are never modified."""

import itertools
import logging
import math
import os
import queue
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from eyepost import config
from eyepost.background import call_in_background
from eyepost.errors import EyepostError
from eyepost.intake import mounts
from eyepost.intake.directory_poller import DirectoryPoller
from eyepost.intake.inbox_files import InboxFiles, PendingFile, get_modification_time, get_stat_fingerprint
from eyepost.intake.ingestor import Ingestor
from eyepost.metadata.filename_parser import make_printable
from eyepost.store import inbox_index
from eyepost.store.database import Database, StoreError
from eyepost.workflow.operator_state import FirstSighting

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.1
_RECHECK_INTERVAL_SECONDS = 0.02  # while a file is pending
_HEARTBEAT_TIMEOUT_SECONDS = 30  # a system call on a share whose server is down can block indefinitely
_MAX_LIVE_FILE_COUNT = 8  # more pending files than this are a bulk copy
_BULK_COPY_GAP_SECONDS = 1.0  # a file that follows a bulk copy this soon is part of it
_MAX_CHECKS_PER_STEP = 200
_MAX_REPORTED_DIRECTORY_COUNT = 10


class DirectoryWatcher(events.FileSystemEventHandler):
    """Each step ingests at most one photo: a live file, else a member of an open ZIP, else a backlog file."""

    name = "inbox"

    def __init__(self, root: Path, ingestor: Ingestor, db: Database, settings: config.InboxConfig) -> None:
        self._ingestor, self._db, self._settings = ingestor, db, settings
        self._events: queue.SimpleQueue[tuple[str, str, bool, FirstSighting]] = queue.SimpleQueue()
        self._live_files: dict[str, PendingFile] = {}
        self._batch_files: OrderedDict[str, PendingFile] = OrderedDict()
        self._bulk_copy_until = -math.inf
        self._observer: BaseObserver | None = None
        self._root_inode: tuple[int, int] | None = None  # device and inode; None while the inbox is unreachable
        self._unreadable_directories: frozenset[str] = frozenset()
        self._last_heartbeat = time.monotonic()
        self._is_failing = False
        self._root_opened = call_in_background(lambda: self._open_root(root))
        with suppress(TimeoutError):  # an unresponsive share must not delay the page
            self._root_opened.result(mounts.ACCESS_TIMEOUT_SECONDS)

    @property
    def is_connected(self) -> bool:
        return self._root_inode is not None and time.monotonic() - self._last_heartbeat < _HEARTBEAT_TIMEOUT_SECONDS

    def list_alerts(self) -> list[str]:
        conditions = {
            "inbox_missing": not self.is_connected,
            "inbox_unreadable": self.is_connected and self._unreadable_directories,
            "intake_failing": self._is_failing,
        }
        return [code for code, is_active in conditions.items() if is_active]

    def get_status(self) -> dict[str, object]:
        unreadable = sorted(self._unreadable_directories)[:_MAX_REPORTED_DIRECTORY_COUNT]
        return {
            "inbox": {"folder": self._settings.directory, "connected": self.is_connected},
            "unreadable_folders": list(map(make_printable, unreadable)),
        }

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        """Queue `event`. Runs in the observer's thread."""
        old_name, name = (
            os.fsdecode(path).removeprefix(f"{self._root}/")
            for path in (event.src_path, event.dest_path or event.src_path)
        )
        is_closed = event.event_type in (events.EVENT_TYPE_CLOSED, events.EVENT_TYPE_MOVED)
        self._events.put((old_name, name, is_closed, self._ingestor.record_first_sighting()))

    def run(self, stop: threading.Event) -> None:
        """Ingest files until `stop` is set. It first waits for the inbox to open, which a hung share can delay."""
        self._root_opened.result()
        next_poll_at, has_progressed = 0.0, False
        while not stop.is_set():
            has_pending = self._live_files or self._batch_files or self._files.has_tasks
            idle_seconds = _RECHECK_INTERVAL_SECONDS if has_pending else max(0, next_poll_at - time.monotonic())
            self._drain_events(0 if has_progressed else idle_seconds)
            self._record_heartbeat()
            try:
                if time.monotonic() >= next_poll_at:
                    next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
                    if self._check_root():
                        self._poll_tree()
                    else:
                        next_poll_at = time.monotonic() + mounts.RETRY_INTERVAL_SECONDS
                has_progressed = self._run_step()
            except (EyepostError, OSError) as error:  # the file stays pending, and is retried
                if not self._is_failing:
                    log.error("An inbox file could not be ingested: %s", getattr(error, "strerror", None) or error)
                self._is_failing = True
                stop.wait(0.5)
            else:
                self._is_failing = self._is_failing and not has_progressed and self._ingestor.priority.is_active
        self._stop_observer()

    def _record_heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()

    def _open_root(self, root: Path) -> None:
        self._root = Path(os.path.realpath(root))
        # Created only on the first start: later, a missing directory raises an alert.
        if not inbox_index.is_inbox_created(self._db, self._root) and not mounts.find_unmounted_parent(self._root):
            with suppress(OSError, StoreError):
                self._root.mkdir(parents=True, exist_ok=True)
                inbox_index.record_inbox_created(self._db, self._root)
        self._files = InboxFiles(self._root, self._ingestor, self._db, self._settings.stability_timeout_seconds)
        self._check_root()

    def _drain_events(self, timeout_seconds: float) -> None:
        with suppress(queue.Empty):
            while True:
                old_name, name, is_closed, sighting = self._events.get(bool(timeout_seconds), timeout_seconds or None)
                timeout_seconds, renamed = 0, None
                if old_name != name:
                    self._files.rename_file(old_name, name)
                    renamed = self._live_files.pop(old_name, None) or self._batch_files.pop(old_name, None)
                pending = self._batch_files.get(name) or self._live_files.get(name)
                if pending is None:
                    pending = renamed or PendingFile(sighting, is_backlog=False)
                    self._add_file(name, pending)
                pending.is_closed = is_closed

    def _add_file(self, name: str, pending: PendingFile) -> None:
        """Queue a new file. A bulk copy goes ahead of the backlog, newest first, because it may hide a live photo."""
        if pending.is_backlog or pending.is_batch:
            self._batch_files[name] = pending
            return
        self._live_files[name] = pending
        if len(self._live_files) <= _MAX_LIVE_FILE_COUNT and time.monotonic() >= self._bulk_copy_until:
            self._ingestor.priority.record_activity()
            return
        for bulk_name, bulk_file in self._live_files.items():
            bulk_file.is_batch = True
            self._batch_files[bulk_name] = bulk_file
            self._batch_files.move_to_end(bulk_name, last=False)
        self._live_files.clear()
        self._bulk_copy_until = time.monotonic() + _BULK_COPY_GAP_SECONDS + self._poller.listing_interval_seconds

    def _run_step(self) -> bool:
        """Finish with at most one photo or file. Returns whether there was one."""
        if self._process_first_stable(self._live_files):
            return True
        is_batch_allowed = not self._ingestor.priority.is_active
        if self._files.has_tasks:  # no further batch file is opened meanwhile, which bounds memory and descriptors
            return self._files.advance_tasks(is_batch_allowed)
        return is_batch_allowed and self._process_first_stable(self._batch_files)

    def _process_first_stable(self, files: dict[str, PendingFile]) -> bool:
        for name, pending in itertools.islice(files.items(), _MAX_CHECKS_PER_STEP):
            if self._files.process_if_stable(name, pending):
                del files[name]
                return True
        return False

    def _poll_tree(self) -> None:
        files, names = self._files, list(self._poller.poll_changes())
        recovered_prefixes = tuple(f"{directory}/".lstrip("/") for directory in self._unreadable_directories)
        self._update_unreadable_directories()
        for name in (*names, *files.recent_names):
            if name in self._live_files or name in self._batch_files:
                continue
            self._record_heartbeat()
            if get_stat_fingerprint(self._root / name) not in (None, files.known_fingerprints.get(name)):
                # A known file that the first sweep finds changed was changed while the inbox was not watched.
                is_first_sweep = self._poller.sweep_count <= 1 and name not in files.recent_names
                is_backlog = (is_first_sweep and name in files.known_fingerprints) or name.startswith(
                    recovered_prefixes
                )
                self._add_file(name, PendingFile(self._ingestor.record_first_sighting(), is_backlog))

    def _update_unreadable_directories(self) -> None:
        if new_count := len(self._poller.unreadable_directories - self._unreadable_directories):
            log.error("Inbox subdirectories that cannot be read: %d. /api/status names them.", new_count)
        self._unreadable_directories = self._poller.unreadable_directories

    def _check_root(self) -> bool:
        """Return whether the inbox is reachable, and rescan it if it was replaced. An empty mount point is not."""
        inode, mount_point = None, ""
        with suppress(OSError):
            root_stat = mounts.stat_directory(self._root)
            mount_point = next(str(path) for path in (self._root, *self._root.parents) if os.path.ismount(path))
            is_unmounted = len(mount_point) < len(inbox_index.get_mount_point(self._db, self._root))
            if not is_unmounted and (self._root_inode or not mounts.find_unmounted_parent(self._root)):
                inode = (root_stat.st_dev, root_stat.st_ino)
        if inode != self._root_inode:
            self._stop_observer()
            self._root_inode = inode
            if inode:
                with suppress(StoreError):  # a full disk must not prevent the start
                    inbox_index.record_mount_point(self._db, self._root, mount_point)
                self._poller = DirectoryPoller(self._root, self._files.known_fingerprints, self._record_heartbeat)
                self._batch_files = self._list_backlog()
                self._update_unreadable_directories()
                self._start_observer()
        return inode is not None

    def _list_backlog(self) -> OrderedDict[str, PendingFile]:
        """Return the unknown files, oldest first, so that the newest ends up on the screen."""
        sighting = self._ingestor.record_first_sighting()

        def get_sort_key(name: str) -> tuple[float, str]:
            self._record_heartbeat()
            return get_modification_time(get_stat_fingerprint(self._root / name)), name

        names = sorted(self._poller.list_all_files(), key=get_sort_key)
        return OrderedDict((name, PendingFile(sighting, is_backlog=True)) for name in names)

    def _start_observer(self) -> None:
        if not self._settings.file_events:
            return
        try:
            observer = Observer()
            event_types = [events.FileCreatedEvent, events.FileClosedEvent, events.FileMovedEvent]
            observer.schedule(self, str(self._root), recursive=True, event_filter=event_types)
            observer.start()
            self._observer = observer
        except OSError as error:
            log.warning("inotify is unavailable for the inbox (%s), so it is only polled.", error.strerror)

    def _stop_observer(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer = None
