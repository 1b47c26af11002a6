import os
import time

from eyepost.intake.directory_poller import DirectoryPoller


def test_poll_changes_large_tree_finds_all_files_within_budget(tmp_path):
    for index in range(100):
        (tmp_path / f"p{index}").mkdir()
        for name in "abcde":
            (tmp_path / f"p{index}" / name).touch()
    known = set()
    poller = DirectoryPoller(tmp_path, known)
    known.update(poller.list_all_files())
    assert len(known) == 500
    (tmp_path / "p77" / "new").touch()
    (tmp_path / "p3" / "sub").mkdir()
    (tmp_path / "p3" / "sub" / "new").touch()
    original_stat = (tmp_path / "p9").stat()
    (tmp_path / "p9" / "new").touch()
    os.utime(
        tmp_path / "p9", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns)
    )  # as on a share that never updates it
    seen = set()
    for _ in range(20):
        time.sleep(0.01)
        seen.update(polled := list(poller.poll_changes()))
        assert len(polled) < 70
    assert seen == known | {"p77/new", "p3/sub/new", "p9/new"}
