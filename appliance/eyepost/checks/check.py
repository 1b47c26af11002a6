"""The result of one diagnostic check."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    name: str
    level: Literal["ok", "warn", "FAIL"]
    detail: str
    fix: str = ""


def make_check(name: str, passed: object, detail: str, fix: str, level: Literal["warn", "FAIL"] = "FAIL") -> Check:
    """Return an "ok" check if `passed`, and otherwise one at `level` that includes `fix`."""
    return Check(name, "ok", detail) if passed else Check(name, level, detail, fix)
