"""Train the gate and the grader, and adapt a bundle to a site."""

import eyepost  # noqa: F401  # sets ORT_DISABLE_TELEMETRY before any submodule imports onnxruntime
