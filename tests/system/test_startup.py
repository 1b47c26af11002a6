"""An inbox or an address that is unavailable at start-up leaves the page up, raises an alert, and recovers."""

import os
import subprocess
import sys

import pytest

from eyepost.store import secrets
from support.images import encode_dicom, make_dicom, make_jpeg
from support.polling import wait_until

NAMESPACE_ADDRESS = "192.0.2.1"  # assigned by these tests, inside their own network namespace


def assert_inbox_alert(daemon):
    assert daemon.get_alerts() == ["inbox_missing"]
    assert "cannot be reached" in daemon.get_text()


def assert_photo_is_graded(daemon):
    wait_until(lambda: daemon.get_photo_statuses() == ["graded"], 60)
    assert daemon.get_alerts() == []


def test_serve_inbox_missing_on_read_only_file_system_alerts_and_recovers(namespace, tmp_path):
    (writable := tmp_path / "writable").mkdir()
    (read_only := tmp_path / "read-only").mkdir()
    namespace.run("mount", "--bind", "-o", "ro", writable, read_only)  # as ProtectSystem= and ProtectHome= do
    with namespace.run_daemon(f'[inbox]\nfolder = "{read_only}/inbox"') as daemon:
        assert_inbox_alert(daemon)
        (writable / "inbox").mkdir()
        (writable / "inbox" / "1_L.jpg").write_bytes(make_jpeg())
        assert_photo_is_graded(daemon)


def test_serve_inbox_in_private_home_alerts_and_recovers(namespace, tmp_path):
    (inbox := tmp_path / "nurse" / "photos").mkdir(parents=True)
    (inbox / "1_L.jpg").write_bytes(make_jpeg())
    inbox.parent.chmod(0)
    without_capabilities = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    with namespace.run_daemon(f'[inbox]\nfolder = "{inbox}"', without_capabilities) as daemon:
        assert_inbox_alert(daemon)
        inbox.parent.chmod(0o700)
        assert_photo_is_graded(daemon)


@pytest.mark.parametrize("subdirectory", ["", "photos"])
def test_serve_share_never_mounted_alerts_and_recovers(namespace, tmp_path, subdirectory):
    (mount_point := tmp_path / "camera share").mkdir()
    (exported_inbox := tmp_path / "exported" / subdirectory).mkdir(parents=True)
    (exported_inbox / "1_L.jpg").write_bytes(make_jpeg())
    namespace.override_file("/etc/fstab", f"# comment\n//camera/photos {tmp_path}/camera\\040share cifs nofail 0 0\n")
    with namespace.run_daemon(f'[inbox]\nfolder = "{mount_point / subdirectory}"') as daemon:
        assert_inbox_alert(daemon)
        assert list(mount_point.iterdir()) == []
        namespace.run("mount", "--bind", tmp_path / "exported", mount_point)
        assert_photo_is_graded(daemon)


def test_serve_share_unresponsive_alerts_and_recovers(namespace, tmp_path):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("/dev/fuse cannot be opened")
    (inbox := tmp_path / "share" / "photos").mkdir(parents=True)
    (inbox / "1_L.jpg").write_bytes(make_jpeg())
    # Every call on a FUSE mount blocks for as long as its server holds /dev/fuse open and does not reply.
    script = f"""exec 3<>/dev/fuse
        mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 share {inbox.parent} && echo mounted && exec cat"""
    with namespace.spawn("sh", "-c", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == "mounted\n"
        with namespace.run_daemon(f'[inbox]\nfolder = "{inbox}"') as daemon:
            assert_inbox_alert(daemon)
            server.communicate()
            namespace.run("umount", "--lazy", "--no-canonicalize", inbox.parent)
            assert_photo_is_graded(daemon)


def test_serve_dicom_address_unassigned_alerts_and_recovers(namespace, tmp_path):
    (tmp_path / "photo.dcm").write_bytes(encode_dicom(make_dicom()))
    settings = f'[dicom]\nhost = "{NAMESPACE_ADDRESS}"\nport = 11112\nsenders = ["{NAMESPACE_ADDRESS}"]'
    with namespace.run_daemon(settings) as daemon:
        assert daemon.get_alerts() == ["dicom_unavailable"]
        assert "The camera cannot send photos" in daemon.get_text()
        namespace.run("ip", "address", "add", NAMESPACE_ADDRESS, "dev", "lo")
        wait_until(lambda: daemon.get_alerts() == [])
        namespace.run(
            sys.executable, "-m", "pynetdicom", "storescu", "-cx", NAMESPACE_ADDRESS, 11112, tmp_path / "photo.dcm"
        )
        assert_photo_is_graded(daemon)


def test_serve_web_address_unassigned_answers_once_assigned(namespace, tmp_path):
    secrets.write_secret(tmp_path / "data", "page-passphrase-hash", "unused")
    with namespace.run_daemon(f'[web]\nhost = "{NAMESPACE_ADDRESS}"') as daemon:
        assert "web.host" in (tmp_path / "log").read_text()
        namespace.run("ip", "address", "add", NAMESPACE_ADDRESS, "dev", "lo")
        assert 'name="passphrase"' in daemon.get_text("login")
