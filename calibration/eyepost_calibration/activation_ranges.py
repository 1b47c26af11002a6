"""Dynamic ranges of a network's activations over a calibration set, in memory independent of the set's size."""

from collections.abc import Callable, Iterable, Iterator

import cv2
import msgspec
import numpy as np
import onnx
from scipy.special import rel_entr

from eyepost.array_types import FloatArray, ImageArray
from eyepost.errors import EyepostError
from eyepost.inference.backends.cpu import open_session

CALIBRATION_METHODS = ("minmax", "percentile", "halfway", "entropy")
_BIN_COUNT = 2048
_QUANTIZATION_LEVEL_COUNT = 128
_PERCENTILE = 99.999


class ActivationRange(msgspec.Struct, frozen=True):
    """One tensor's calibration statistics; `low` and `high` are its observed extremes."""

    low: float
    high: float
    amax_by_method: dict[str, float] = msgspec.field(name="clips")  # the magnitude at which each method clips
    channel_means: list[float] = msgspec.field(name="means")  # for bias correction after weight quantization

    def get_clipped_range(self, method: str) -> tuple[float, float]:
        """Return (low, high) clipped by `method`. The range includes 0, which padding and ReLU need to be exact."""
        amax = self.amax_by_method[method]
        return min(0.0, max(self.low, -amax)), max(1e-6, min(self.high, amax))


def collect_activation_ranges(
    model: onnx.ModelProto, get_inputs: Callable[[], Iterable[ImageArray]]
) -> dict[str, ActivationRange]:
    """Return the range of each 4-D float tensor in `model.graph.value_info`, by name.

    `get_inputs()` yields uint8 batches of shape (1, S, S, 3). It is called twice: for the extremes, then for the
    histograms between them.
    """
    feature_maps = [
        value
        for value in model.graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT and len(value.type.tensor_type.shape.dim) == 4
    ]
    instrumented_model = onnx.ModelProto()
    instrumented_model.CopyFrom(model)
    instrumented_model.graph.output.extend(feature_maps)
    session, names = open_session(instrumented_model.SerializeToString()), [value.name for value in feature_maps]

    def iterate_activations() -> Iterator[tuple[str, FloatArray]]:
        for pixels in get_inputs():
            yield from zip(names, session.run(names, {"pixels": pixels}), strict=True)

    low, high = dict.fromkeys(names, 0.0), dict.fromkeys(names, 1e-6)
    mean_sums: dict[str, FloatArray] = {}
    input_count = 0
    for name, values in iterate_activations():
        mean_sums[name] = mean_sums.get(name, 0) + values.mean((0, 2, 3))
        if not np.isfinite(mean_sums[name]).all():
            raise EyepostError(f"Activation {name} is not finite; check `mean`, `std` and `scale` in the model config.")
        low[name], high[name] = min(low[name], float(values.min())), max(high[name], float(values.max()))
        input_count += name == names[0]
    max_magnitudes = {name: max(high[name], -low[name]) for name in names}
    histograms = {name: np.zeros(_BIN_COUNT) for name in names}
    for name, values in iterate_activations():
        magnitudes = np.abs(values).reshape(-1, values.shape[-1])
        histograms[name] += cv2.calcHist(
            [magnitudes], [0], None, [_BIN_COUNT], [0, max_magnitudes[name] * 1.000001]
        ).ravel()
    ranges = {}
    for name in names:
        cutoffs = {
            "minmax": _BIN_COUNT,
            "percentile": find_percentile_cutoff(histograms[name]),
            "entropy": find_entropy_cutoff(histograms[name]),
        }
        amax_by_method = {
            method: max_magnitudes[name] * bin_count / _BIN_COUNT for method, bin_count in cutoffs.items()
        }
        # The geometric mean. A lesion is a rare peak: the percentile clips it, and min-max loses resolution to it.
        amax_by_method["halfway"] = (amax_by_method["minmax"] * amax_by_method["percentile"]) ** 0.5
        ranges[name] = ActivationRange(
            low[name], high[name], amax_by_method, (mean_sums[name] / input_count).round(5).tolist()
        )
    return ranges


def find_percentile_cutoff(histogram: FloatArray) -> int:
    """Return how many leading bins of the magnitude `histogram` hold `_PERCENTILE` percent of its values."""
    return int(np.searchsorted(np.cumsum(histogram), histogram.sum() * _PERCENTILE / 100)) + 1


def find_entropy_cutoff(histogram: FloatArray) -> int:
    """Return how many leading bins of the magnitude `histogram` minimize the KL divergence after quantization."""
    # Spikes (ReLU's zeros, the constant background of the field) are one value each, which any scale represents.
    local_medians = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(histogram, 2, "reflect"), 5), axis=1)
    histogram = np.minimum(histogram, 2 * local_medians + 1)

    def compute_divergence(bin_count: int) -> float:
        retained = histogram[:bin_count]
        reference = retained.copy()
        reference[-1] += histogram[bin_count:].sum()
        level_indices = np.arange(bin_count) * _QUANTIZATION_LEVEL_COUNT // bin_count
        level_densities = np.bincount(level_indices, retained) / np.maximum(
            np.bincount(level_indices, reference > 0), 1
        )
        quantized = np.maximum(level_densities[level_indices], 1e-9) * (reference > 0)
        return (
            float(rel_entr(reference / reference.sum(), quantized / quantized.sum()).sum())
            if retained.any()
            else np.inf
        )

    return min(range(_BIN_COUNT, _QUANTIZATION_LEVEL_COUNT - 1, -16), key=compute_divergence)
