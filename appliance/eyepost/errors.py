"""Errors that a user can cause and correct. Commands print them without a traceback."""


class EyepostError(Exception):
    """The input or the configuration is invalid; the message names the cause."""


class UnreadableError(EyepostError):
    """A file holds no complete image. `reason` is the stable code that goes into its result."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.reason, str(self))  # so that it can be raised across a process boundary
