"""Count every call into the fakes, and fail chosen ones.

In a test, set `plan`. For another process, FAKE_GPU_FAULTS names a JSON file of {call: "fail" | "abort" | "wrong"}.
"""

import json
import os
import threading
from functools import wraps
from pathlib import Path

calls = []
plan = {}  # by a call's name, or by its number
current = threading.local()
RAISES = object()


class Error(Exception):
    """Like pycuda's, it is not a RuntimeError."""


def get_injected_fault(name):
    path = Path(os.environ.get("FAKE_GPU_FAULTS", "/nonexistent"))
    faults_by_call = plan | (json.loads(path.read_text()) if path.exists() else {})
    return faults_by_call.get(name) or faults_by_call.get(len(calls))


def inject_faults(failure=RAISES, needs_context=True):
    """`failure` is what the real call returns when it fails."""

    def decorate_function(function):
        @wraps(function)
        def call_with_faults(*arguments):
            assert not needs_context or getattr(current, "depth", 0), f"{function.__name__} without a current context"
            calls.append((function.__qualname__, threading.get_ident()))
            if (fault := get_injected_fault(function.__qualname__)) == "abort":
                os.abort()
            if fault != "fail":
                return function(*arguments)
            if failure is RAISES:
                raise Error(f"{function.__qualname__} failed")
            return failure

        return call_with_faults

    return decorate_function
