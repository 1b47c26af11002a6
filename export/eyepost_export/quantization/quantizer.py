"""A network with its activation ranges: builds each target's graph, and ranks layers by quantization sensitivity."""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

import msgspec
import numpy as np
import onnx

from eyepost.array_types import FloatArray, ImageArray
from eyepost.bundle.manifest import Role, Target
from eyepost.errors import EyepostError
from eyepost.inference.backends.cpu import CpuBackend
from eyepost_calibration.activation_ranges import CALIBRATION_METHODS, ActivationRange, collect_activation_ranges
from eyepost_export.model_import.loader import FloatNetwork
from eyepost_export.quantization.cpu_graph import build_cpu_graph
from eyepost_export.quantization.gpu_graphs import build_fp16_graph, build_tensorrt_graph
from eyepost_export.quantization.weight_quantization import list_quantizable_layers

log = logging.getLogger(__name__)

InputFactory = Callable[[], Iterable[ImageArray]]
_RANKING_PHOTO_COUNT = 12
_MAX_RANKING_TRIALS = 50


class CalibrationTable(msgspec.Struct, frozen=True):
    """A network's activation ranges by tensor name, and the chosen calibration method."""

    method: str
    errors: dict[str, float]  # for each method, the root mean square change in the logits
    ranges: dict[str, ActivationRange]
    photo_count: int = msgspec.field(name="photos")


def compute_graph_hash(network: FloatNetwork) -> str:
    """Return the SHA-256 of `network`'s preprocessing name and graph, which keys its stored ranges."""
    return hashlib.sha256(network.spec.preprocessing.encode() + network.model.SerializeToString()).hexdigest()


def run_graph(
    graph: bytes, role: Role, target: Target, inputs: Iterable[ImageArray]
) -> Iterator[dict[str, FloatArray]]:
    """Run the serialized ONNX `graph` on the CPU; yield its outputs by name for each uint8 input (1, S, S, 3)."""
    with CpuBackend({role: graph}, target) as backend:
        for pixels in inputs:
            yield backend.run_network(role, pixels)


def calibrate_network(network: FloatNetwork, get_inputs: InputFactory, method: str | None = None) -> CalibrationTable:
    """Collect activation ranges; unless `method` is given, choose the one with the lowest logit RMSE against FP32."""
    if not (int8_layers := list_quantizable_layers(network.model)):
        raise EyepostError(f"The {network.role} has no convolution to quantize.")
    ranges = collect_activation_ranges(network.model, get_inputs)
    reference = _compute_logits(network, network.model, "float", get_inputs())
    errors = {
        name: _compute_rmse(
            reference,
            _compute_logits(network, build_cpu_graph(network.model, ranges, name, int8_layers), "cpu", get_inputs()),
        )
        for name in CALIBRATION_METHODS
    }
    return CalibrationTable(method or min(errors, key=errors.__getitem__), errors, ranges, len(reference))


class Quantizer:
    """`get_inputs()` yields the uint8 inputs (1, S, S, 3) on which layers are ranked."""

    def __init__(self, network: FloatNetwork, calibration_table: CalibrationTable, get_inputs: InputFactory) -> None:
        self.network, self.calibration_table, self._get_inputs = network, calibration_table, get_inputs
        self.layers = list_quantizable_layers(network.model)
        self._rankings: dict[Target, list[str]] = {}

    def build_graph(self, target: Target, float_layers: Collection[str] = ()) -> onnx.ModelProto:
        """Return the graph for `target`. For the INT8 targets, the layers named in `float_layers` stay in FP32."""
        if target in ("float", "fp16"):
            return self.network.model if target == "float" else build_fp16_graph(self.network.model)
        build_int8_graph = build_cpu_graph if target == "cpu" else build_tensorrt_graph
        return build_int8_graph(
            self.network.model,
            self.calibration_table.ranges,
            self.calibration_table.method,
            set(self.layers) - set(float_layers),
        )

    def rank_layers_by_sensitivity(self, target: Target) -> list[str]:
        """Return the layer names by descending logit RMSE when that layer alone is quantized.

        The targets place their Q/DQ nodes differently, so each has its own ranking.
        """
        if target not in self._rankings:
            log.info("Ranking the %s's layers for %s.", self.network.role, target)
            self._rankings[target] = rank_layers(self.layers, self._make_error_function(target))
        return self._rankings[target]

    def _make_error_function(self, target: Target) -> Callable[[Collection[str]], float]:
        probe_inputs = list(islice(self._get_inputs(), _RANKING_PHOTO_COUNT))
        reference = _compute_logits(self.network, self.network.model, "float", probe_inputs)
        return lambda int8_layers: _compute_rmse(
            reference,
            _compute_logits(
                self.network, self.build_graph(target, set(self.layers) - set(int8_layers)), target, probe_inputs
            ),
        )


def rank_layers(names: list[str], measure_error: Callable[[Collection[str]], float]) -> list[str]:
    """Sort `names` by descending sensitivity, with at most `_MAX_RANKING_TRIALS` calls of `measure_error`.

    A deep network is measured in groups of consecutive layers, and only the most sensitive groups are bisected.
    """
    group_size = 1 if len(names) <= _MAX_RANKING_TRIALS else math.ceil(len(names) / 12)
    group_errors = {
        group: measure_error(group)
        for group in (tuple(names[start : start + group_size]) for start in range(0, len(names), group_size))
    }
    for _ in range((_MAX_RANKING_TRIALS - 12) // 2 if group_size > 1 else 0):
        worst = max((group for group in group_errors if len(group) > 1), key=group_errors.__getitem__)
        del group_errors[worst]
        group_errors |= {half: measure_error(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    # Independent errors add in quadrature, which gives each layer's part of its group's error.
    return [
        name
        for group in sorted(group_errors, key=lambda group: -group_errors[group] / len(group) ** 0.5)
        for name in group
    ]


def _compute_logits(
    network: FloatNetwork, model: onnx.ModelProto, target: Target, inputs: Iterable[ImageArray]
) -> FloatArray:
    return np.array(
        [outputs["scores"] for outputs in run_graph(model.SerializeToString(), network.role, target, inputs)]
    )


def _compute_rmse(reference: FloatArray, logits: FloatArray) -> float:
    return float(np.sqrt(np.mean((reference - logits) ** 2)))
