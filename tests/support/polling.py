"""Wait for a state that another thread or process reaches."""

import time


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(0.03)
    return value
