"""Temperature from the kernel's thermal zones."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

THERMAL = Path("/sys/class/thermal")
_HOT_MARGIN_CELSIUS = 10.0  # degrees below the first throttling point that count as hot


class Temperature(NamedTuple):
    celsius: float
    is_hot: bool


def read_temperature(root: Path = THERMAL) -> Temperature | None:
    """Return the hottest readable zone, or None if there is none. A Jetson's powered-off zones give errors."""
    readings = []
    for zone in root.glob("thermal_zone*"):
        with suppress(OSError, ValueError):
            celsius = int(_read_sysfs_value(zone / "temp")) / 1000
            type_paths = [
                path for path in zone.glob("trip_point_*_type") if _read_sysfs_value(path) in ("passive", "critical")
            ]
            trip_points = [
                int(_read_sysfs_value(path.with_name(path.name.replace("_type", "_temp")))) / 1000
                for path in type_paths
            ]
            # An Orin also lists a passive point at 70 degrees, which only warns of a hot surface.
            readings.append(
                Temperature(celsius, any(celsius >= trip - _HOT_MARGIN_CELSIUS for trip in trip_points if trip > 80))
            )
    return Temperature(max(readings).celsius, any(reading.is_hot for reading in readings)) if readings else None


def _read_sysfs_value(path: Path) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # only os.read turns EAGAIN into an OSError
    try:
        return os.read(descriptor, 64).decode().strip()
    finally:
        os.close(descriptor)
