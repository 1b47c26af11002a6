"""Worker restart and fallback: the installed bundle on the GPU if that works, and on the CPU meanwhile."""

import logging
import queue
import threading
from pathlib import Path
from typing import Self

from eyepost import config
from eyepost.bundle.archive import DEFAULT_BUNDLE, BundleError
from eyepost.inference.backends.fallback import (
    GPU_TARGETS,
    format_gpu_failure,
    get_cpu_backend,
    list_gpu_backends,
    list_gpu_backends_after,
)
from eyepost.inference.bundle_store import BundleStore
from eyepost.inference.worker import Worker, WorkerError
from eyepost.inference.worker_preloader import WorkerPreloader

log = logging.getLogger(__name__)

ENGINE_BUILD_TIMEOUT_SECONDS = 3600.0


class WorkerSupervisor:
    """Only the grading thread calls its methods; others read `worker`, `fallback_reason` and `bundle_error`."""

    def __init__(self, data_directory: Path, settings: config.ModelConfig) -> None:
        self._bundle_store, self._engine_directory, self._settings = (
            BundleStore(data_directory),
            data_directory / "engines",
            settings,
        )
        self._build_results: queue.SimpleQueue[tuple[Path, Worker | None, list[str]]] = queue.SimpleQueue()
        self._preloader = WorkerPreloader(get_cpu_backend(settings.backend), settings.threads)
        self._candidates: list[Path] = []
        self._gpu_backends: list[str] = []
        self._fallback_reasons: list[str] = []
        self.worker: Worker | None = None
        self.bundle_error: str | None = None
        self.is_building = False

    @property
    def fallback_reason(self) -> str | None:
        """Why a better backend is not running."""
        progress = ["TensorRT engines are being built"] if self.is_building else []
        return "; ".join(self._fallback_reasons + progress) or None

    def get_worker(self) -> Worker:
        """Return a live worker for the current bundle, starting one if needed. Raises WorkerError if none runs."""
        try:
            candidates, bundle_error = self._bundle_store.list_candidates(), None
        except BundleError as error:
            candidates, bundle_error = [DEFAULT_BUNDLE], str(error)
        if candidates[:1] != self._candidates[:1]:
            # After an install the previous bundle grades until the new one is ready; a withdrawn one stops at once.
            may_continue = self.worker and self.worker.is_alive and self.worker.bundle in candidates
            if self.worker and may_continue and not self._preloader.preload_worker(candidates[0]):
                return self.worker
            backend = self._settings.backend
            self._gpu_backends = list_gpu_backends(backend)
            self._fallback_reasons, self.bundle_error = [], bundle_error
            self._start_cpu_worker(candidates)
        elif self.worker is None or not self.worker.is_alive:
            self._start_cpu_worker(candidates)
        while not self._build_results.empty():
            self._activate_gpu_worker(*self._build_results.get())
        assert self.worker
        return self.worker

    def downgrade_gpu_backend(self, error: WorkerError) -> bool:
        """If the failed worker was on the GPU, fall back to the next backend. Returns whether it was."""
        if self.worker is None or not _is_on_gpu(self.worker):
            return False
        self._fallback_reasons.append(f"{self.worker.info.backend} failed while grading: {error}")
        self._gpu_backends = list_gpu_backends_after(self.worker.info.target)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self.worker:
            self.worker.close()

    def _start_cpu_worker(self, bundles: list[Path]) -> None:
        for bundle in bundles:
            try:
                self._replace_worker(self._preloader.take_worker(bundle))
            except WorkerError as error:
                log.error("A model bundle does not run: %s", error)
                if bundle == bundles[-1]:
                    raise
                self.bundle_error = str(error)
                continue
            if bundle == bundles[0] != DEFAULT_BUNDLE:
                self.bundle_error = None
            self._candidates = bundles
            if self._gpu_backends:
                self.is_building = True
                threading.Thread(
                    target=self._start_gpu_worker, args=(bundle, list(self._gpu_backends)), name="engines", daemon=True
                ).start()
            return

    def _start_gpu_worker(self, bundle: Path, backends: list[str]) -> None:
        """Try each of `backends` in a new process, so that a crash or hang in the driver also falls back."""
        failure_reasons: list[str] = []
        for backend in backends:
            try:
                self._build_results.put(
                    (
                        bundle,
                        Worker(
                            bundle,
                            backend,
                            self._settings.threads,
                            self._engine_directory,
                            ENGINE_BUILD_TIMEOUT_SECONDS,
                        ),
                        failure_reasons,
                    )
                )
                return
            except WorkerError as error:
                failure_reasons.append(format_gpu_failure(backend, error))
        self._build_results.put((bundle, None, failure_reasons))

    def _activate_gpu_worker(self, bundle: Path, gpu_worker: Worker | None, failure_reasons: list[str]) -> None:
        if self.worker and self.worker.bundle == bundle:
            self.is_building = False
            self._fallback_reasons = list(
                dict.fromkeys(
                    [
                        *self._fallback_reasons,
                        *failure_reasons,
                        *([gpu_worker.info.fallback_reason] if gpu_worker and gpu_worker.info.fallback_reason else []),
                    ]
                )
            )
            if gpu_worker and _is_on_gpu(gpu_worker):
                self._replace_worker(gpu_worker)
                return
            self._gpu_backends = []
        if gpu_worker:
            gpu_worker.close()

    def _replace_worker(self, worker: Worker) -> None:
        previous, self.worker = self.worker, worker
        if previous:
            previous.close()
        log.info("Grading with %s on %s.", worker.info.model, worker.info.backend)


def _is_on_gpu(worker: Worker) -> bool:
    return worker.info.target in GPU_TARGETS.values()
