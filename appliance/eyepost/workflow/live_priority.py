"""Live photos have priority over batch work, because a patient is waiting for their verdict."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_LINGER_SECONDS = 0.3  # covers the gaps between arrival, ingestion, grading and the page's request
_MAX_WAIT_SECONDS = 2.0


class LivePriority:
    """Thread-safe. It holds no stored state: after a restart, no photo is live."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._hold_count = 0
        self._active_until = -math.inf
        self._photo_ids_by_sender: defaultdict[str, list[int]] = defaultdict(list)

    @property
    def is_active(self) -> bool:
        """Whether a live photo is in progress, so that no batch work should start."""
        return self._hold_count > 0 or time.monotonic() < self._active_until

    def record_activity(self) -> None:
        """Make `is_active` true for `_LINGER_SECONDS`."""
        self._active_until = time.monotonic() + _LINGER_SECONDS

    @contextmanager
    def hold_batch_work(self) -> Iterator[None]:
        """Keep `is_active` true during the block, and for `_LINGER_SECONDS` after it."""
        with self._lock:
            self._hold_count += 1
        try:
            yield
        finally:
            self.record_activity()
            with self._lock:
                self._hold_count -= 1

    def wait_until_inactive(self) -> None:
        """Block while `is_active`, for at most `_MAX_WAIT_SECONDS`."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while self.is_active and time.monotonic() < deadline:
            time.sleep(0.05)

    def enqueue_photo(self, photo_id: int, sender: str) -> None:
        """Add a live photo to the queue of `sender`, which identifies its camera."""
        with self._lock:
            self._photo_ids_by_sender[sender].append(photo_id)

    def remove_photo(self, photo_id: int) -> None:
        """Remove `photo_id` from its queue, if it is in one."""
        with self._lock:
            for sender, photo_ids in list(self._photo_ids_by_sender.items()):
                if photo_id in photo_ids:
                    photo_ids.remove(photo_id)
                if not photo_ids:
                    del self._photo_ids_by_sender[sender]

    def get_next_photo_id(self) -> int | None:
        """Return the newest photo of the sender with the shortest queue, so that a bulk push starves no camera."""
        with self._lock:
            queues = self._photo_ids_by_sender.values()
            return min(queues, key=lambda photo_ids: (len(photo_ids), -photo_ids[-1]))[-1] if queues else None
