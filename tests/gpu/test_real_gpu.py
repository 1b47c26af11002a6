"""These run by themselves where TensorRT, pycuda and a GPU exist."""

import pytest

from eyepost import Screener
from eyepost.inference.backends.base import BackendError
from eyepost.inference.backends.gpu import probe_gpu
from support.images import make_jpeg


@pytest.mark.parametrize(
    ("backend", "expected_backend"), [("tensorrt", "tensorrt int8"), ("tensorrt-fp16", "tensorrt fp16")]
)
def test_gpu_backend_real_engine_matches_cpu(backend, expected_backend, tmp_path):
    try:
        probe_gpu()
    except BackendError as error:
        pytest.skip(f"no GPU: {error}")
    for _ in ("built", "cached"):
        with (
            Screener(backend="cpu") as cpu_screener,
            Screener(backend=backend, engine_directory=tmp_path) as gpu_screener,
        ):
            assert (gpu_screener.backend.name, gpu_screener.backend.fallback_reason) == (expected_backend, None)
            for kind in ("healthy", "sick", "blurred"):
                (tmp_path / kind).write_bytes(make_jpeg(kind))
                actual, expected = gpu_screener.grade(tmp_path / kind), cpu_screener.grade(tmp_path / kind)
                assert (actual.status, actual.refer, actual.eye) == (expected.status, expected.refer, expected.eye)
                assert actual.severity == pytest.approx(expected.severity, abs=0.15)
