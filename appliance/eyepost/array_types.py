"""Type aliases for NumPy arrays."""

from typing import Any

from numpy.typing import NDArray

# OpenCV's stubs lose the element type at every call, so these names document it without enforcing it.
ImageArray = NDArray[Any]  # uint8: rows, columns and, for colour, BGR
FloatArray = NDArray[Any]
