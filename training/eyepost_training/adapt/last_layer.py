"""Fine-tune a grader's output layer on a site's photos, as an L2-regularized linear correction of its logits."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from scipy.optimize import minimize
from scipy.special import expit

from eyepost.array_types import FloatArray
from eyepost.errors import EyepostError
from eyepost.output_schema import (
    OTHER_DISEASE,
    SCORE_BOUNDARIES,
)
from eyepost_calibration.datasets.labels import Label
from eyepost_export.model_import.class_activation_map import find_feature_maps
from eyepost_export.model_import.loader import FloatNetwork
from eyepost_export.onnx_graph import GraphEditor, declare_float, get_shape, serialize_graph

_BIAS_L2_PENALTY = 0.3


@dataclass(frozen=True)
class LogitCorrection:
    """An affine map from features (photos, features) to logit offsets (photos, scores)."""

    weights: FloatArray  # (features, scores)
    bias: FloatArray  # (scores,)

    def __call__(self, features: FloatArray) -> FloatArray:
        return features @ self.weights + self.bias


def make_ordinal_targets(labels: Sequence[Label], score_names: Sequence[str]) -> FloatArray:
    """Return the 0 or 1 target of each score, such as `over_1`, with shape (photos, scores); NaN if unknown."""

    def get_target(label: Label, score: str) -> bool | None:
        output, boundary = SCORE_BOUNDARIES[score]
        if output is OTHER_DISEASE:  # keeps the scale for which its threshold was fitted
            return None
        level = label.get_level(output)
        return None if level is None else level > boundary

    return np.array([[get_target(label, score) for score in score_names] for label in labels], float)


def compute_cross_entropy(logits: FloatArray, targets: FloatArray) -> float:
    """Return the summed binary cross-entropy, ignoring NaN `targets`."""
    return float(np.nansum(np.logaddexp(0, logits) - logits * targets))


def fit_correction(features: FloatArray, logits: FloatArray, targets: FloatArray, l2_penalty: float) -> LogitCorrection:
    """Fit a logistic regression on standardized `features` (photos, features), with `logits` as a fixed offset.

    `logits` and `targets` have shape (photos, scores).
    """
    mean, std = features.mean(0), features.std(0) + 0.1 * features.std(0).mean() + 1e-9
    design = np.column_stack([(features - mean) / std / np.sqrt(features.shape[1]), np.ones(len(features))])
    penalties = np.append(np.full(features.shape[1], l2_penalty), _BIAS_L2_PENALTY)[:, None]

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        weights = parameters.reshape(len(penalties), -1)
        corrected = logits + design @ weights
        gradient = design.T @ np.nan_to_num(expit(corrected) - targets) + penalties * weights
        return compute_cross_entropy(corrected, targets) + float((penalties * weights**2).sum()) / 2, gradient.ravel()

    initial = np.zeros(len(penalties) * logits.shape[1])
    solution = minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B").x.reshape(len(penalties), -1)
    weights = solution[:-1] / std[:, None] / np.sqrt(features.shape[1])
    return LogitCorrection(weights, solution[-1] - mean @ weights)


def add_features_output(network: FloatNetwork) -> FloatNetwork:
    """Return `network` with the output `features` (1, F): the mean and maximum of each channel of its feature maps."""
    editor, features, feature_count = _add_pooled_features(network)
    editor.add_output("features", features, [1, feature_count])
    return replace(network, model=serialize_graph(editor.graph))


def apply_correction(network: FloatNetwork, correction: LogitCorrection) -> FloatNetwork:
    """Return `network` with `correction`, fitted on the features of `add_features_output`, added to its `scores`."""
    editor, features, _ = _add_pooled_features(network)
    scores = editor.values["scores"]
    scores.name = f"{features.name}_scores"
    offsets = editor.add_node("Gemm", features, *map(editor.add_constant, (correction.weights, correction.bias)))
    corrected = declare_float(editor.add_node("Add", scores, offsets, output_name="scores"), get_shape(scores))
    editor.graph.outputs[editor.graph.outputs.index(scores)] = corrected
    return replace(network, model=serialize_graph(editor.graph))


def _add_pooled_features(network: FloatNetwork) -> tuple[GraphEditor, ir.Value, int]:
    # A grader may have been adapted before, so the prefix must differ from that of its earlier correction.
    editor = GraphEditor(network.model, f"site_{hashlib.sha256(network.model.SerializeToString()).hexdigest()[:6]}")
    if not (feature_maps := find_feature_maps(editor.values["scores"])):
        raise EyepostError("Only a convolutional grader can be fine-tuned. Its thresholds can still be refitted.")
    pooled = [
        editor.add_node(op_type, value, axes=[2, 3], keepdims=0)
        for value in feature_maps
        for op_type in ("ReduceMean", "ReduceMax")
    ]
    return editor, editor.add_node("Concat", *pooled, axis=1), 2 * sum(get_shape(value)[1] for value in feature_maps)
