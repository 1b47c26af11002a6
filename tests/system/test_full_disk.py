"""A file system with 0 bytes free, which the camera fills again whenever space is released."""

import sys

import pytest

from eyepost.exports.archive import ArchiveReader, find_archives
from eyepost.exports.merging import merge_exports
from support.cli import run_cli
from support.environment import REPOSITORY_ROOT
from support.images import make_jpeg
from support.polling import wait_until
from support.stores import create_store

SETTINGS = '[inbox]\nfolder = "{inbox}"\n[disk]\nrefuse_mb = 1\nwarn_mb = 2\n'
ADD_VISIT_AND_CRASH = """
import os, pathlib, sys
sys.path.insert(0, sys.argv[2])
from support.stores import add_visit, create_store
add_visit(repository := create_store(pathlib.Path(sys.argv[1])), "B", 0, 3)
os._exit(0)  # the visit is only in the write-ahead log
"""


def fill_disk(namespace, data_directory):
    namespace.run("sh", "-c", f"cat /dev/zero >> {data_directory}/filler", exit_code=1)


@pytest.mark.parametrize("state", ["reserve", "no reserve", "no reserve, after a crash"])
def test_serve_zero_bytes_free_shows_and_exports_results_then_recovers(namespace, tmp_path, state):
    data_directory, inbox = tmp_path / "data", tmp_path / "inbox"
    data_directory.mkdir()
    inbox.mkdir()
    namespace.run("mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", data_directory)
    (inbox / "A_L.jpg").write_bytes(make_jpeg())
    with namespace.run_daemon(settings := SETTINGS.format(inbox=inbox)) as daemon:
        wait_until(lambda: daemon.get_photo_statuses() == ["graded"])
    if "crash" in state:
        namespace.run(sys.executable, "-c", ADD_VISIT_AND_CRASH, data_directory, REPOSITORY_ROOT / "tests")
    if state != "reserve":
        namespace.run("rm", data_directory / "reserve")
        namespace.run("rm", "-f", data_directory / "eyepost.sqlite-shm")
    photo_count = 3 if "crash" in state else 1
    fill_disk(namespace, data_directory)
    (inbox / "A_R.jpg").write_bytes(make_jpeg(laterality="right"))
    with namespace.run_daemon(settings) as daemon:
        fill_disk(namespace, data_directory)
        wait_until(lambda: "disk_full" in daemon.get_alerts())
        assert "The disk is full" in daemon.get_text()
        assert daemon.get_photo_statuses() == ["graded"] * photo_count
        (passphrase_path := tmp_path / "passphrase").write_text("a long enough phrase")
        for command in ("usb-export", "backup"):
            options = (f"--data={data_directory}", f"--passphrase-file={passphrase_path}")
            namespace.run(sys.executable, "-m", "eyepost", command, tmp_path / command, *options)
            fill_disk(namespace, data_directory)
        archives = (ArchiveReader(path, passphrase_path.read_text()) for path in find_archives(tmp_path / "usb-export"))
        assert len(merge_exports(archives).photos) == photo_count
        namespace.run("rm", data_directory / "filler")
        wait_until(lambda: daemon.get_photo_statuses() == ["graded"] * (photo_count + 1))
        wait_until(lambda: daemon.get_alerts() == [])


@pytest.mark.parametrize("has_reserve", [True, False])
def test_export_and_backup_zero_bytes_free_are_complete(namespace, tmp_path, has_reserve):
    data_directory, drive = tmp_path / "data", tmp_path / "drive"
    data_directory.mkdir()
    namespace.run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", data_directory)
    namespace.run(sys.executable, "-c", ADD_VISIT_AND_CRASH, data_directory, REPOSITORY_ROOT / "tests")
    namespace.run("rm", data_directory / "eyepost.sqlite-shm")
    if has_reserve:
        namespace.run("fallocate", "-l", "4m", data_directory / "reserve")
    env = {"EYEPOST_PASSPHRASE": "a long enough phrase"}
    variables = ("env", f"TMPDIR={data_directory}", *map("=".join, env.items()))
    for command in ("usb-export", "usb-export", "backup"):
        fill_disk(namespace, data_directory)
        namespace.run(*variables, sys.executable, "-m", "eyepost", command, drive / command, "--data", data_directory)
    for directory, expected_count in zip(sorted(drive.glob("usb-export/*")), (1, int(not has_reserve)), strict=True):
        assert f"Referrals: {expected_count}" in run_cli("merge", directory, "--out", tmp_path / "all", env=env).stdout
    run_cli("restore", drive / "backup", "--data", tmp_path / "restored", env=env)
    assert [visit.state.outcome for visit in create_store(tmp_path / "restored").list_newest_visits(9)] == [
        "refer_urgent"
    ]
