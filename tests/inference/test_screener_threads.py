"""Preprocessing on another thread changes no result."""

import threading
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from eyepost import Screener
from support.images import make_jpeg


def test_grade_from_several_threads_matches_one_thread(tmp_path):
    paths = [tmp_path / kind for kind in ("healthy", "sick", "blurred", "dark")]
    for path in paths:
        path.write_bytes(make_jpeg(path.name))
    with Screener(threads=1) as screener:
        expected = [replace(screener.grade(path), ms=None) for path in paths]
    with Screener(threads=2) as screener, ThreadPoolExecutor(4) as executor:
        assert [replace(result, ms=None) for result in executor.map(screener.grade, paths * 2)] == expected * 2


def test_close_after_grading_joins_the_preprocessing_thread(tmp_path):
    (path := tmp_path / "photo").write_bytes(make_jpeg())
    initial_threads = set(threading.enumerate())
    with Screener(threads=2) as screener:
        screener.grade(path)
        assert set(threading.enumerate()) - initial_threads
    assert not set(threading.enumerate()) - initial_threads
