"""Wake the pages and the lamp when anything that they show may have changed."""

import secrets
import threading


class ChangeNotifier:
    """`state_version` is an opaque token that is replaced on each change."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self.state_version = secrets.token_hex(6)

    def notify_change(self) -> None:
        """Replace `state_version` and wake every waiting thread."""
        with self._condition:
            self.state_version = secrets.token_hex(6)
            self._condition.notify_all()

    def wait_for_change(self, state_version: str, timeout_seconds: float) -> bool:
        """Return whether the version differs from `state_version` before the timeout."""
        with self._condition:
            return self._condition.wait_for(lambda: self.state_version != state_version, timeout_seconds)
