"""The TensorRT backend's logic, against the fake runtime."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from eyepost import Screener
from eyepost.inference.backends import gpu
from eyepost.inference.backends.base import BackendError
from support.cli import run_cli
from support.images import make_jpeg
from support.polling import wait_until

FAKES_DIRECTORY = Path(__file__).with_name("fakes")
PYTHONPATH_WITH_FAKES = os.pathsep.join(filter(None, [str(FAKES_DIRECTORY), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.syspath_prepend(FAKES_DIRECTORY)
    monkeypatch.setattr(gpu, "probe_gpu", lambda: {"gpu": "Fake", "capability": [8, 7]})
    yield importlib.import_module("faults")
    for name in ("faults", "tensorrt", "pycuda", "pycuda.driver"):
        sys.modules.pop(name, None)


@pytest.fixture
def photos(tmp_path):
    for kind in ("healthy", "sick"):
        (tmp_path / kind).write_bytes(make_jpeg(kind))
    return tmp_path / "healthy", tmp_path / "sick"


def count_calls(faults, name):
    return sum(call_name.endswith(name) for call_name, _ in faults.calls)


def test_gpu_backend_matches_cpu_with_one_thread_and_fixed_buffers(faults, screener, photos, tmp_path):
    with Screener(engine_directory=tmp_path) as gpu_screener:
        allocation_count = count_calls(faults, "mem_alloc")
        for photo in (*photos, *photos):
            actual, expected = gpu_screener.grade(photo), screener.grade(photo)
            assert (actual.backend, actual.backend_note, actual.refer) == ("tensorrt int8", None, expected.refer)
            assert actual.severity == pytest.approx(expected.severity, abs=0.1)
        assert count_calls(faults, "mem_alloc") == count_calls(faults, "pagelocked_empty") == allocation_count
        assert count_calls(faults, "Stream.__init__") == len({thread for _, thread in faults.calls}) == 1
        faults.plan["IExecutionContext.execute_async_v3"] = "fail"
        with pytest.raises(BackendError, match="did not run"):  # and not the last photo's outputs
            gpu_screener.grade(photos[0])
    assert not sys.modules["pycuda.driver"]._live


def test_engine_cache_damaged_plan_or_new_version_rebuilds(faults, tmp_path, monkeypatch):
    def count_builds():
        initial_count = count_calls(faults, "build_serialized_network")
        with Screener(engine_directory=tmp_path) as screener:
            assert screener.backend.name == "tensorrt int8"
        return count_calls(faults, "build_serialized_network") - initial_count

    assert (count_builds(), count_builds()) == (2, 0)
    plan = next(tmp_path.glob("*.plan"))
    plan.write_bytes(plan.read_bytes()[:-9] + b"bit rot!!")
    assert count_builds() == 1
    assert next(tmp_path.glob("*.timings")).read_bytes().count(b"timed;") == 3
    monkeypatch.setattr("tensorrt.__version__", "11.4.0")
    assert count_builds() == 2


@pytest.mark.parametrize(
    ("wrong_precisions", "expected_backend"), [(["int8"], "tensorrt fp16"), (["int8", "fp16"], "onnxruntime-cpu int8")]
)
def test_open_backend_failed_self_test_falls_back(faults, photos, tmp_path, wrong_precisions, expected_backend):
    faults.plan.update(dict.fromkeys(wrong_precisions, "wrong"))
    with Screener(engine_directory=tmp_path) as screener:
        result = screener.grade(photos[0])
    assert (result.backend, result.refer) == (expected_backend, False)
    assert result.backend_note.count("failed its self-test") == len(wrong_precisions)


def test_open_backend_any_failed_call_falls_back(faults, photos, tmp_path):
    Screener(engine_directory=tmp_path / "all").close()
    for index, name in enumerate(dict.fromkeys(name for name, _ in faults.calls)):
        faults.plan.clear()
        faults.plan[name] = "fail"
        with Screener(engine_directory=tmp_path / str(index)) as screener:
            result = screener.grade(photos[1])
        is_optional_call = "timing" in name.lower()
        assert (result.backend, result.refer) == (
            "tensorrt int8" if is_optional_call else "onnxruntime-cpu int8",
            True,
        ), name
        assert is_optional_call or "TensorRT fp16" in result.backend_note
    assert index > 20


def test_daemon_uses_cpu_during_build_and_after_gpu_crash(appliance):
    plan = appliance.root / "faults.json"
    appliance.env = {"PYTHONPATH": PYTHONPATH_WITH_FAKES, "FAKE_GPU_FAULTS": str(plan)}
    status = appliance.start().get_status()
    assert (status["backend"], status["backend_note"]) == ("onnxruntime-cpu int8", "TensorRT engines are being built")
    wait_until(lambda: appliance.get_status()["backend"] == "tensorrt int8")
    assert appliance.write_and_wait("1_L.jpg", make_jpeg())["backend"] == "tensorrt int8"
    plan.write_text(json.dumps({"IExecutionContext.execute_async_v3": "abort"}))
    photo = appliance.write_and_wait("2_L.jpg", make_jpeg("sick"))
    assert (photo["refer"], photo["backend"]) == (True, "onnxruntime-cpu int8")
    assert "tensorrt int8 failed while grading" in photo["backend_note"]
    wait_until(lambda: "TensorRT fp16: the worker died" in appliance.get("device").text)


def test_doctor_and_bundle_engines_report_backend_and_fallback_reason(tmp_path):
    env = {"PYTHONPATH": PYTHONPATH_WITH_FAKES, "FAKE_GPU_FAULTS": str(tmp_path / "faults.json")}
    assert "tensorrt int8" in run_cli("bundle", "engines", "--data", tmp_path, env=env).stdout
    assert "gpu Fake" in run_cli("doctor", "--data", tmp_path, env=env).stdout
    (tmp_path / "faults.json").write_text(json.dumps({"init": "abort"}))
    assert "onnxruntime-cpu int8, because TensorRT int8" in run_cli("doctor", "--data", tmp_path, env=env).stdout
    assert (
        "will run on onnxruntime-cpu" in run_cli("bundle", "engines", "--data", tmp_path, env=env, exit_code=1).stderr
    )
