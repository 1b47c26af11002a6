"""Eyepost: offline diabetic-retinopathy screening.

>>> from eyepost import Screener
>>> result = Screener().grade("photo.jpg")
>>> print(result.status, result.grade, result.refer)
"""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eyepost.inference.screener import Screener

__all__ = ["Screener"]

# Without this, onnxruntime stores a device id and resolves its telemetry host, even after
# `disable_telemetry_events()`. It must be set before onnxruntime is imported; child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `eyepost --help` does not wait for NumPy and onnxruntime.
    if name == "Screener":
        from eyepost.inference.screener import Screener

        return Screener
    raise AttributeError(f"module 'eyepost' has no attribute {name!r}")
