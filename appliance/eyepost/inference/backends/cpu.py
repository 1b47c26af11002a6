"""onnxruntime on the CPU."""

import os
from collections.abc import Mapping

import onnxruntime

from eyepost.array_types import FloatArray, ImageArray
from eyepost.bundle.manifest import Role, Target
from eyepost.inference.backends.base import Backend, BackendError

onnxruntime.disable_telemetry_events()


def get_core_count() -> int:
    """Return the number of CPUs that this process may use."""
    return len(os.sched_getaffinity(0))


def open_session(graph: bytes, threads: int | None = None, fuse: bool = True) -> onnxruntime.InferenceSession:
    """Load the ONNX `graph`. Without `fuse`, Q/DQ nodes run as written, which emulates a GPU graph on a CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or get_core_count()
    options.log_severity_level = 4
    # Each session has its own threads; one that kept spinning after its run would slow the next network.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not fuse:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        raise BackendError(f"onnxruntime cannot load the network: {error}") from error


class CpuBackend(Backend):
    runtime = "onnxruntime-cpu"

    def __init__(
        self, graphs: Mapping[Role, bytes], target: Target, threads: int | None = None, gate_threads: int | None = None
    ) -> None:
        """`gate_threads` overrides `threads` for the gate."""
        self.target = target
        self._sessions = {
            role: open_session(
                graph, gate_threads if gate_threads and role == "gate" else threads, target != "tensorrt"
            )
            for role, graph in graphs.items()
        }

    def _run_inference(self, role: Role, pixels: ImageArray) -> dict[str, FloatArray]:
        session = self._sessions[role]
        names = [output.name for output in session.get_outputs()]
        try:
            return dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))
        except Exception as error:
            raise BackendError(f"onnxruntime cannot run the {role}: {error}") from error

    def close(self) -> None:
        self._sessions.clear()
