"""Detect drift in the stored results. Detected codes are stored, so that exports include them."""

import time
from contextlib import suppress

from eyepost.bundle.archive import Bundle, BundleError
from eyepost.inference.worker import Worker
from eyepost.rules.drift import EARLIER_WINDOW_SIZE, RECENT_WINDOW_SIZE, DriftBaseline, find_drift
from eyepost.store.queries import Queries

_CHECK_INTERVAL_SECONDS = 3.0


class DriftMonitor:
    def __init__(self, queries: Queries) -> None:
        self._queries, self._db = queries, queries.db
        self._worker: Worker | None = None
        self._baselines: list[DriftBaseline] = []
        self._checked_state: object = None
        self._checked_at = -_CHECK_INTERVAL_SECONDS
        self.detected_codes, self._acknowledged_codes = (
            (self._db.get_metadata(key) or "").split() for key in ("drift", "drift_seen")
        )

    @property
    def unacknowledged_codes(self) -> list[str]:
        return [code for code in self.detected_codes if code not in self._acknowledged_codes]

    def acknowledge_drift(self) -> None:
        """Clear the alerts. The detected codes stay on the Device page and in exports."""
        self._save_codes(self.detected_codes, self.detected_codes)

    def check_drift(self, worker: Worker | None) -> None:
        """Update `detected_codes` if the results or `worker` changed, at most once per check interval."""
        if worker is None or time.monotonic() - self._checked_at < _CHECK_INTERVAL_SECONDS:
            return
        self._checked_at, state = time.monotonic(), (worker, self._queries.get_progress())
        if state == self._checked_state:
            return
        if worker is not self._worker:
            with suppress(BundleError):  # the worker holds its networks in memory, and may outlive the file
                self._worker, self._baselines = worker, list(Bundle(worker.bundle).manifest.drift_baselines.values())
        detected_codes: list[str] = list(
            find_drift(self._queries.list_drift_samples(RECENT_WINDOW_SIZE + EARLIER_WINDOW_SIZE), self._baselines)
        )
        if detected_codes != self.detected_codes:
            # A new camera's score can oscillate around the `unfamiliar` threshold, so that code alerts only once.
            self._save_codes(
                detected_codes, [code for code in self._acknowledged_codes if code in (*detected_codes, "unfamiliar")]
            )
        self._checked_state = state

    def _save_codes(self, detected_codes: list[str], acknowledged_codes: list[str]) -> None:
        with self._db.transaction():
            self._db.set_metadata("drift", " ".join(detected_codes))
            self._db.set_metadata("drift_seen", " ".join(acknowledged_codes))
        self.detected_codes, self._acknowledged_codes = detected_codes, acknowledged_codes
