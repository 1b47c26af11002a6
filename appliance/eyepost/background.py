"""Calls that may block indefinitely, such as any system call on a network share whose server is down."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def call_in_background[Value](function: Callable[[], Value]) -> Future[Value]:
    """Run `function` in a daemon thread. A `ThreadPoolExecutor` would wait for it when the process exits."""
    future: Future[Value] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future
