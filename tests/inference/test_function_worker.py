"""Calls in a child process."""

import os
import time
from functools import partial

import pytest

from eyepost.errors import UnreadableError
from eyepost.imaging.thumbnails import render_preview
from eyepost.inference.function_worker import FunctionWorker, FunctionWorkerError


def test_call_function_crash_timeout_or_error_raises_and_next_call_succeeds(tmp_path):
    with FunctionWorker(niceness=1) as worker:
        with pytest.raises(FunctionWorkerError, match="crashed"):
            worker.call_function(partial(os._exit, 1))
        with pytest.raises(FunctionWorkerError, match="did not respond within 1 s"):
            worker.call_function(partial(time.sleep, 60), timeout_seconds=1)
        with pytest.raises(FunctionWorkerError, match=r"raised ValueError$"):
            worker.call_function(partial(int, "a patient ID"))
        with pytest.raises(UnreadableError) as raised:
            worker.call_function(partial(render_preview, tmp_path / "missing.jpg"))
        assert raised.value.reason == "cannot_open"
        assert worker.call_function(os.getpid) != os.getpid()
        assert worker.call_function(partial(os.nice, 0)) == min(19, os.nice(0) + 1)
