"""Import, quantize and validate trained networks, and package them as a bundle."""

import eyepost  # noqa: F401  # sets ORT_DISABLE_TELEMETRY before any submodule imports onnxruntime
