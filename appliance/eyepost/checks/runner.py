"""Run every check. A check that raises an error is reported as a failure."""

from collections.abc import Iterator
from pathlib import Path

from eyepost.checks.check import Check
from eyepost.checks.connections import check_connections
from eyepost.checks.deployment import check_data_directory
from eyepost.checks.serial_ports import check_ch340_drivers, check_serial_ports
from eyepost.checks.service import check_service
from eyepost.checks.storage import check_disk_encryption, check_usb_drive_support
from eyepost.checks.system import check_gpu, check_machine, check_model
from eyepost.config import Config, load_config
from eyepost.daemon.status_socket import query_status
from eyepost.errors import EyepostError

_SERVICE_DATA_DIRECTORY = Path("/var/lib/eyepost")  # as in systemd/eyepost.service


def run_checks(data_directory: Path | None, inbox: Path | None, config_file: Path | None) -> Iterator[Check]:
    """Yield each check as it finishes. Without `data_directory`, the checks that need one are left out."""
    yield from check_machine()
    inbox_override: dict[str, object] = {"folder": inbox and str(inbox)}
    try:
        config = load_config(config_file, inbox=inbox_override)
        yield Check("settings", "ok", str(config_file or "the defaults"))
    except EyepostError as error:
        config = load_config(None, inbox=inbox_override)
        yield Check("settings", "FAIL", str(error), "Correct the file; docs/settings.md lists every key.")
    for name, checks in (
        ("sticks", check_usb_drive_support()),
        ("data folder", check_data_directory(data_directory, config)),
        ("links", check_connections(config)),
        ("ch340 driver", check_ch340_drivers()),
        ("serial", check_serial_ports(config.serial)),
        ("gpu", check_gpu(config.model)),
        ("model", _check_service_and_model(data_directory, config)),
    ):
        try:
            yield from checks
        except (EyepostError, OSError) as error:
            yield Check(name, "FAIL", str(error), "Run as the service's user, and check the disk.")


def _check_service_and_model(data_directory: Path | None, config: Config) -> Iterator[Check]:
    service_directory, status = data_directory or _SERVICE_DATA_DIRECTORY, None
    if service_directory.is_dir():
        yield from check_disk_encryption(service_directory)
        try:
            if (status := query_status(service_directory)) is None:
                yield Check("service", "warn", f"not running on {service_directory}", "systemctl start eyepost")
        except TimeoutError:
            yield Check("service", "FAIL", "running, but it does not reply", "systemctl restart eyepost")
    if status:
        yield from check_service(status)
    yield from check_model(data_directory, config.model, service_is_running=status is not None)
