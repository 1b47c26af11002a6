"""Check that a backend reproduces the outputs that were recorded when the bundle was made."""

import io

import numpy as np

from eyepost.array_types import FloatArray
from eyepost.bundle.archive import Bundle
from eyepost.bundle.manifest import get_vectors_member_name
from eyepost.inference.backends.base import Backend, BackendError
from eyepost.output_schema import SCORE_BOUNDARIES, SCORE_TOLERANCE, TENSOR_TOLERANCES

_RELATIVE_TOLERANCE = 0.05


def run_self_test(backend: Backend, bundle: Bundle) -> None:
    """Run each network on its test vectors, and raise `BackendError` on a mismatch. This also warms `backend` up."""
    for role, network in bundle.manifest.networks.items():
        score_tolerances = [
            SCORE_BOUNDARIES[name][0].tolerance if name in SCORE_BOUNDARIES else SCORE_TOLERANCE
            for name in network.scores
        ]
        tolerances = {**TENSOR_TOLERANCES, "scores": score_tolerances}
        with np.load(io.BytesIO(bundle.read_member(get_vectors_member_name(role))), allow_pickle=False) as vectors:
            expected = {name: vectors[key] for name in tolerances if (key := f"{backend.target}/{name}") in vectors}
            if "scores" not in expected or not len(vectors["pixels"]):
                raise BackendError(f"the bundle has no self-test vectors for its {role}")
            if expected["scores"].shape[1:] != (len(network.scores),):
                raise BackendError(f"the self-test vectors of the {role} do not have {len(network.scores)} scores")
            for index, pixels in enumerate(vectors["pixels"]):
                outputs = backend.run_network(role, pixels[None])
                for name, values in expected.items():
                    if mismatch := _describe_mismatch(outputs.get(name), values[index], np.asarray(tolerances[name])):
                        raise BackendError(f"the {role} failed its self-test: output {name!r} {mismatch}")


def _describe_mismatch(actual: FloatArray | None, expected: FloatArray, tolerance: FloatArray) -> str | None:
    if actual is None or actual.shape != expected.shape:
        return f"is missing or does not have shape {expected.shape}"
    if np.allclose(actual, expected, _RELATIVE_TOLERANCE, tolerance):
        return None
    return f"has max_abs_error={np.abs(actual - expected).max():.3f}, which exceeds atol={tolerance.min()}"
