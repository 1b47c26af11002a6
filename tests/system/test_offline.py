"""No command looks up a name, contacts another host or stores a device id. Each runs in its own network namespace."""

import sys
import time

import pytest

from support.images import encode_dicom, make_dicom, make_jpeg
from support.network_trace import find_outside_contacts, get_trace_prefix
from support.polling import wait_until

OBSERVATION_SECONDS = 15  # onnxruntime's telemetry makes its first lookup about 9 s after a session opens


@pytest.mark.parametrize("call", ["gethostbyname('eyepost.invalid')", "create_connection(('192.0.2.1', 9))"])
def test_find_outside_contacts_lookup_or_connection_is_detected(namespace, tmp_path, call):
    namespace.run("ip", "address", "add", "192.0.2.1", "dev", "lo")
    script = f"import contextlib, socket\nwith contextlib.suppress(OSError): socket.{call}"
    namespace.run(*get_trace_prefix(tmp_path / "trace"), sys.executable, "-c", script)
    assert find_outside_contacts(tmp_path / "trace")


@pytest.mark.parametrize("package", ["eyepost", "eyepost_calibration", "eyepost_export", "eyepost_training"])
def test_package_import_disables_telemetry_before_onnxruntime_loads(namespace, package):
    script = f"import os, sys, {package}; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert namespace.run(sys.executable, "-c", script).split() == ["1", "False"]


def test_serve_default_settings_contacts_nothing(namespace, tmp_path):
    (tmp_path / "photo.dcm").write_bytes(encode_dicom(make_dicom()))
    settings = f'[inbox]\nfolder = "{tmp_path}/inbox"\n[dicom]\nport = 11112'
    with namespace.run_daemon(settings, get_trace_prefix(tmp_path / "trace")) as daemon:
        deadline = time.monotonic() + OBSERVATION_SECONDS
        (tmp_path / "inbox" / "1_R.jpg").write_bytes(make_jpeg(laterality="right"))
        namespace.run(sys.executable, "-m", "pynetdicom", "storescu", "-cx", "127.0.0.1", 11112, tmp_path / "photo.dcm")
        wait_until(lambda: daemon.get_photo_statuses() == ["graded", "graded"], 60)
        assert "Eyepost" in daemon.get_text()
        time.sleep(max(0, deadline - time.monotonic()))
    assert find_outside_contacts(tmp_path / "trace") == []
    assert list(namespace.home.iterdir()) == []


def test_grade_default_settings_contacts_nothing(namespace, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(make_jpeg())
    command = (sys.executable, "-m", "eyepost", "grade", "--json", tmp_path / "photo.jpg")
    assert '"graded"' in namespace.run(*get_trace_prefix(tmp_path / "trace"), *command)
    assert find_outside_contacts(tmp_path / "trace") == []
    assert list(namespace.home.iterdir()) == []
