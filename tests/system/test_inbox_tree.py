"""Inbox subdirectories that cannot be read or are nested very deeply, and an inbox that is no longer a mount."""

import json
import shutil
import subprocess

import pytest

from support.cli import run_cli
from support.images import make_jpeg
from support.polling import wait_until

DROP_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")  # root would ignore the permissions


@pytest.mark.parametrize("mode", [0o000, 0o400], ids=["no access", "no search permission"])
def test_watcher_unreadable_subdirectory_alerts_then_ingests_as_backlog(namespace, tmp_path, mode):
    (locked := tmp_path / "inbox" / "day" / "locked").mkdir(parents=True)
    (locked / "1_L.jpg").write_bytes(make_jpeg())
    for ignored_name in ("lost+found", ".Trash-0"):
        (tmp_path / "inbox" / ignored_name).mkdir(0o000)
    locked.chmod(mode)
    with namespace.run_daemon(f'[inbox]\nfolder = "{tmp_path}/inbox"', DROP_CAPABILITIES) as daemon:
        wait_until(lambda: daemon.get_alerts() == ["inbox_unreadable"])
        status = json.loads(daemon.get_text("api/status"))
        assert (status["ok"], status["unreadable_folders"]) == (False, ["day/locked"])
        locked.chmod(0o700)
        wait_until(lambda: daemon.get_photo_statuses() == ["graded"])
        assert json.loads(daemon.get_text("api/photos"))[0]["latency_ms"] is None  # only a live photo has one
        wait_until(lambda: daemon.get_alerts() == [])
        locked.chmod(mode)
        wait_until(lambda: daemon.get_alerts() == ["inbox_unreadable"])


def test_watcher_tree_1100_deep_ingests_its_photo(appliance):
    deep_directory = "d/" * 1100
    try:
        subprocess.run(["mkdir", "-p", deep_directory], cwd=appliance.inbox, check=True)
        (appliance.inbox / deep_directory / "1_L.jpg").write_bytes(make_jpeg())
        assert appliance.start().wait_for_results(1)[0]["status"] == "graded"
        subprocess.run(["mkdir", "-p", "e/" * 2100], cwd=appliance.inbox, check=True)  # longer than PATH_MAX
        wait_until(lambda: appliance.get_status()["alerts"] == ["inbox_unreadable"])
        assert appliance.write_and_wait("2_L.jpg", make_jpeg())["status"] == "graded"
    finally:
        appliance.stop()
        subprocess.run(["rm", "-rf", appliance.inbox], check=True)


def test_watcher_restored_device_accepts_inbox_that_was_a_mount(namespace, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    namespace.run("mount", "-t", "tmpfs", "tmpfs", inbox)
    with namespace.run_daemon(settings := f'[inbox]\nfolder = "{inbox}"') as daemon:
        assert daemon.get_alerts() == []
        namespace.run("umount", "--lazy", inbox)
        wait_until(lambda: daemon.get_alerts() == ["inbox_missing"])
    environment = {"EYEPOST_PASSPHRASE": "a long enough phrase"}
    run_cli("backup", tmp_path / "backups", "--data", tmp_path / "data", env=environment)
    shutil.rmtree(tmp_path / "data")
    (backup,) = (tmp_path / "backups").iterdir()
    run_cli("restore", backup, "--data", tmp_path / "data", env=environment)
    (inbox / "1_L.jpg").write_bytes(make_jpeg())
    with namespace.run_daemon(settings) as daemon:
        wait_until(lambda: daemon.get_photo_statuses() == ["graded"])
        assert daemon.get_alerts() == []
