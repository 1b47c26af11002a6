"""Background jobs started from the page, one at a time: export, backup, bundle installation or rollback."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_
from eyepost.store.database import Database, StoreError
from eyepost.store.export_queries import UNFINISHED_JOBS_KEY

log = logging.getLogger(__name__)

JobKind = Literal["export", "backup", "install", "rollback"]


class JobState(NamedTuple):
    kind: JobKind
    request_key: object  # equal for a repeated submission of one form
    phase: Literal["running", "done", "failed"] = "running"
    result: object = None


class JobRunner:
    """`failures` holds each kind's last error until `dismiss_failure`, or until a job of that kind succeeds."""

    def __init__(self, db: Database, on_change: Callable[[], None]) -> None:
        self._db, self._on_change, self._lock = db, on_change, threading.Lock()
        self.state: JobState | None = None
        unfinished_kinds = (db.get_metadata(UNFINISHED_JOBS_KEY) or "").split()
        self.failures: dict[JobKind, Exception] = {  # replaced, never mutated, so that readers need no lock
            kind: EyepostError(N_("It had not succeeded when Eyepost last stopped. Try again."))
            for kind in get_args(JobKind)
            if kind in unfinished_kinds
        }

    def start_job(self, kind: JobKind, function: Callable[[], object], request_key: object) -> None:
        """Run `function` in a thread; it returns `state.result`. Ignores a repeat; raises if another job runs."""
        with self._lock:
            if self.is_repeat(request_key):
                return
            if self.state and self.state.phase == "running":
                raise EyepostError(N_("Another job is still running. Wait for it to end."))
            self.state = state = JobState(kind, request_key)
            self._save_unfinished_kinds()
        self._on_change()
        threading.Thread(target=self._run_job, args=(state, function), name=kind, daemon=True).start()

    def is_repeat(self, request_key: object) -> bool:
        """Return whether `request_key` is that of the current job, which is running or has succeeded."""
        state = self.state
        return state is not None and state.request_key == request_key and state.phase != "failed"

    def clear_state(self) -> None:
        """Discard a finished job's state, so that "safe to remove" is never shown for another USB drive."""
        with self._lock:
            if self.state and self.state.phase != "running":
                self.state = None

    def dismiss_failure(self, kind: str) -> None:
        with self._lock:
            self.failures = {other: error for other, error in self.failures.items() if other != kind}
            self._save_unfinished_kinds()
        self._on_change()

    def _run_job(self, state: JobState, function: Callable[[], object]) -> None:
        try:
            state = state._replace(phase="done", result=function())
            failure = {}
        except Exception as error:
            is_expected = isinstance(error, EyepostError | OSError)  # another's message could contain a patient ID
            detail = (getattr(error, "strerror", None) or error) if is_expected else type(error).__name__
            log.warning("The %s failed: %s", state.kind, detail)
            state, failure = state._replace(phase="failed"), {state.kind: error}
        with self._lock:
            self.failures = {kind: other for kind, other in self.failures.items() if kind != state.kind} | failure
            self.state = state
            self._save_unfinished_kinds()
        self._on_change()

    def _save_unfinished_kinds(self) -> None:
        """Let a failure, or a job that a power cut ends, be shown after a restart. Requires `_lock`."""
        running_kinds = [self.state.kind] if self.state and self.state.phase == "running" else []
        with suppress(StoreError):  # a job must also run on a full disk
            self._db.set_metadata(UNFINISHED_JOBS_KEY, " ".join([*self.failures, *running_kinds]))
