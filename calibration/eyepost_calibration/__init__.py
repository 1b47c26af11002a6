"""Labelled datasets, calibration sets, activation ranges, decision thresholds and evaluation metrics."""

import eyepost  # noqa: F401  # sets ORT_DISABLE_TELEMETRY before any submodule imports onnxruntime
