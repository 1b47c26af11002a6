"""Self-test vectors: synthetic inputs, and each graph's reference outputs for them."""

import io
from collections.abc import Mapping

import numpy as np

from eyepost.bundle.manifest import Network, Role, Target
from eyepost_export.quantization.quantizer import run_graph
from eyepost_export.synthetic_fundus import make_synthetic_inputs


def record_test_vectors(role: Role, network: Network, graphs: Mapping[Target, bytes]) -> bytes:
    """Return an .npz file with `pixels`, and `{target}/{output}` in float16 for every output except `heat`."""
    pixels = make_synthetic_inputs(network)
    arrays = {"pixels": pixels}
    for target, graph in graphs.items():
        outputs = list(run_graph(graph, role, target, pixels[:, None]))
        arrays |= {
            f"{target}/{name}": np.stack([output[name] for output in outputs]).astype(np.float16)
            for name in outputs[0]
            if name != "heat"
        }
    np.savez(file := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return file.getvalue()
