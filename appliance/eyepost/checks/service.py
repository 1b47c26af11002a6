"""What the running service uses. Its user and sandbox differ from `doctor`'s, so it is queried, not imitated."""

from collections.abc import Iterator

from eyepost.checks.check import Check, make_check
from eyepost.daemon.alerts import ALERTS
from eyepost.daemon.status_socket import ServiceStatus


def check_service(status: ServiceStatus) -> Iterator[Check]:
    """Report the backend and the alerts in `status`."""
    yield Check("service", "ok", f"running, with the model {status.model}" if status.model else "running")
    yield make_check(
        "backend",
        status.backend and not status.backend_note,
        f"the service runs on {status.backend or 'no backend'}"
        + (f", because {status.backend_note}" if status.backend_note else ""),
        "Read `journalctl -u eyepost`. If the gpu check passes, add the groups of /dev/nv* and /dev/dri/* to the unit.",
        "warn" if status.backend else "FAIL",
    )
    for code in status.alerts:
        if alert := ALERTS.get(code):  # the service may be another release
            yield Check("service alert", "FAIL" if alert.stops_screening else "warn", code, alert.text)
