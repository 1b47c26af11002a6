"""The built wheel on aarch64 Python 3.12 under qemu, as `.ci/arm` installs it."""

import json
import subprocess
import sys

import pytest

from support.cli import run_cli
from support.environment import REPOSITORY_ROOT, skip_or_fail
from support.images import encode_dicom, encode_image, make_image, make_jpeg, make_lossless_jpeg_dicom, make_raw_dicom
from support.polling import wait_until

ARM_PYTHON = REPOSITORY_ROOT / ".arm" / "python"
EXACT_FIELDS = ("file", "status", "reasons", "eye", "grade", "refer", "model", "backend")
SEVERITY_TOLERANCE = 0.05  # in grades; the two architectures' INT8 kernels round differently


@pytest.fixture(autouse=True)
def require_arm_python():
    if not ARM_PYTHON.exists():
        skip_or_fail("aarch64 Python (from .ci/arm)")


def run_on_arm(*arguments):
    process = subprocess.run([ARM_PYTHON, *arguments], capture_output=True, text=True, timeout=1200)
    assert process.returncode == 0, process.stderr + process.stdout
    return process.stdout


def test_wheel_on_aarch64_imports_every_module_without_toolchain():
    script = """
import importlib, importlib.util, pkgutil, platform, sys, eyepost
for module in pkgutil.walk_packages(eyepost.__path__, "eyepost."):
    if module.name != "eyepost.__main__":
        importlib.import_module(module.name)
print(platform.machine(), *sys.version_info[:2], importlib.util.find_spec("torch"), ".arm" in eyepost.__file__)
"""
    assert run_on_arm("-c", script).split() == ["aarch64", "3", "12", "None", "True"]


def test_grade_on_aarch64_passes_self_test_and_matches_host(tmp_path):
    (photo_directory := tmp_path / "photos").mkdir()
    photos = {
        "healthy.jpg": make_jpeg(),
        "sick.jpg": make_jpeg("sick", "right"),
        "blurred.jpg": make_jpeg("blurred"),
        "sick.png": encode_image(".png", make_image("sick")),
        "lossless.dcm": encode_dicom(
            make_lossless_jpeg_dicom(make_raw_dicom(make_image()[:-1, :-1, ::-1].copy()), tmp_path)
        ),
    }
    for name, content in photos.items():
        (photo_directory / name).write_bytes(content)
    arguments = ("grade", "--json", "--backend=cpu", photo_directory)  # a backend loads only if it passes the self-test
    expected_results = [json.loads(line) for line in run_cli(*arguments).stdout.splitlines()]
    actual_results = [json.loads(line) for line in run_on_arm("-m", "eyepost", *arguments).splitlines()]
    assert len(actual_results) == len(photos)
    assert {result["status"] for result in actual_results} == {"graded", "retake"}
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert {field: actual[field] for field in EXACT_FIELDS} == {field: expected[field] for field in EXACT_FIELDS}
        assert actual["severity"] == pytest.approx(expected["severity"], abs=SEVERITY_TOLERANCE)


def test_serve_on_aarch64_grades_inbox_photo(appliance, grade_bytes, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(ARM_PYTHON))
    appliance.settings = "[latency]\nhang_seconds = 60"  # emulation is slow
    appliance.start().write_to_inbox("1_L.jpg", content := make_jpeg("sick"))
    (actual,) = wait_until(lambda: [photo for photo in appliance.list_photos() if photo["status"] != "pending"], 300)
    expected = grade_bytes(content)
    assert (actual["status"], actual["refer"], actual["backend"]) == ("graded", expected.refer, "onnxruntime-cpu int8")
    assert appliance.get().status_code == 200
