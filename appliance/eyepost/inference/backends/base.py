"""The abstract backend."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from eyepost.array_types import FloatArray, ImageArray
from eyepost.bundle.manifest import PRECISIONS, Role, Target
from eyepost.errors import EyepostError


class BackendError(EyepostError):
    """A backend could not load or run a network."""


class Backend(ABC):
    runtime: str
    target: Target
    fallback_reason: str | None = None  # why a faster backend is not running

    @property
    def name(self) -> str:
        """The runtime and its precision, such as "tensorrt int8"."""
        return f"{self.runtime} {PRECISIONS[self.target]}"

    def run_network(self, role: Role, pixels: ImageArray) -> dict[str, FloatArray]:
        """Run `role` on uint8 `pixels` (1, S, S, 3). Returns each output by name, without its batch axis."""
        outputs = {
            name: np.asarray(values[0], np.float32) for name, values in self._run_inference(role, pixels).items()
        }
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise BackendError(f"the {role} gave a NaN or infinite output")
        return outputs

    @abstractmethod
    def _run_inference(self, role: Role, pixels: ImageArray) -> dict[str, FloatArray]: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
