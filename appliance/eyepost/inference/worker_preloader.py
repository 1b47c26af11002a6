"""Start a new bundle's worker in the background, so that no photo waits for it to load and self-test."""

from concurrent.futures import Future
from pathlib import Path

from eyepost.background import call_in_background
from eyepost.inference.worker import Worker


class WorkerPreloader:
    """Holds at most one worker that is not yet in use. Not thread-safe."""

    def __init__(self, backend: str, threads: int | None) -> None:
        self._backend, self._threads = backend, threads
        self._futures: dict[Path, Future[Worker]] = {}

    def preload_worker(self, bundle: Path) -> bool:
        """Start a worker for `bundle`, unless that has been done. Returns whether its start has ended."""
        if bundle not in self._futures:
            self._discard_worker()
            self._futures[bundle] = call_in_background(lambda: Worker(bundle, self._backend, self._threads))
        return self._futures[bundle].done()

    def take_worker(self, bundle: Path) -> Worker:
        """Return the preloaded worker for `bundle`, or else start one. Raises `WorkerError` if it does not start."""
        future = self._futures.pop(bundle, None)
        self._discard_worker()
        return future.result() if future else Worker(bundle, self._backend, self._threads)

    def _discard_worker(self) -> None:
        if self._futures:
            self._futures.popitem()[1].add_done_callback(_close_worker)


def _close_worker(future: Future[Worker]) -> None:
    if not future.exception():
        future.result().close()
