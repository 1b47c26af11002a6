"""The values of `--backend` and `model.backend`."""

from typing import Literal, get_args

BackendName = Literal["auto", "cpu", "cpu-float", "tensorrt", "tensorrt-fp16"]
BACKEND_NAMES: tuple[BackendName, ...] = get_args(BackendName)
