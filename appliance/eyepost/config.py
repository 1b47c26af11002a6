"""A site's settings: one TOML file, typed, in which an unknown key is an error."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from eyepost import limits
from eyepost.backend_names import BackendName
from eyepost.errors import EyepostError

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1, le=10_000_000)]
Days = Annotated[int, msgspec.Meta(ge=1, le=3650)]
Months = Annotated[int, msgspec.Meta(ge=1, le=60)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]
Language = Literal["en", "es"]


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address. Raises `ValueError` unless it is an IP literal or "localhost"."""
    return host == "localhost" or ipaddress.ip_address(host).is_loopback


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SiteConfig(_Table, frozen=True):
    name: str = ""
    language: Language = "en"
    refer_to: str = ""


class VisitConfig(_Table, frozen=True):
    hours: Annotated[float, msgspec.Meta(gt=0, le=744)] = 12
    max_attempts: Annotated[int, msgspec.Meta(ge=1, le=10)] = msgspec.field(default=3, name="tries")
    recall_months: Months = 12
    recall_months_mild: Months = 12
    refer_days: Days = 90
    urgent_days: Days = 30
    ungradable_days: Days = 30


class InboxConfig(_Table, frozen=True):
    directory: str | None = msgspec.field(default=None, name="folder")
    name_pattern: str | None = None
    stability_timeout_seconds: Seconds = msgspec.field(default=5, name="patience_seconds")
    file_events: bool = True

    def __post_init__(self) -> None:
        try:
            groups = set(re.compile(self.name_pattern).groupindex) if self.name_pattern is not None else {"patient"}
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"name_pattern is not a regular expression: {error}") from error
        if "patient" not in groups or groups - {"patient", "eye", "date"}:
            raise ValueError("name_pattern needs a group (?P<patient>...), and may also have `eye` and `date`")


class WebConfig(_Table, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 8080
    names: tuple[str, ...] = ()
    certificate: str | None = None  # a PEM file that includes its key; by default a self-signed one is generated

    def __post_init__(self) -> None:
        is_loopback(self.host)


class DicomConfig(_Table, frozen=True):
    host: str = "127.0.0.1"
    port: Port | None = None
    senders: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for sender in self.senders:
            ipaddress.ip_network(sender)
        if not is_loopback(self.host) and not self.senders:
            raise ValueError("a DICOM receiver on a network needs `senders`, the addresses of the cameras")


class ModelConfig(_Table, frozen=True):
    backend: BackendName = "auto"
    threads: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None


class LatencyConfig(_Table, frozen=True):
    gate_ms: PositiveInt = 250
    grade_ms: PositiveInt = 1000
    hang_seconds: Annotated[float, msgspec.Meta(gt=0, le=60)] = 15


class SerialConfig(_Table, frozen=True):
    lamp: str | None = None
    scanner: str | None = None
    printer: str | None = None
    scanner_baud: PositiveInt = 9600
    printer_baud: PositiveInt = 9600
    printer_dots: Literal[384, 576] = 384
    printer_font: str = "DejaVuSans.ttf"


class DiskConfig(_Table, frozen=True):
    warn_mb: PositiveInt = 2048
    refuse_mb: PositiveInt = 200


class ExportConfig(_Table, frozen=True):
    allow_unencrypted: bool = False  # from the page


class Config(_Table, frozen=True):
    site: SiteConfig = SiteConfig()
    visits: VisitConfig = VisitConfig()
    inbox: InboxConfig = InboxConfig()
    web: WebConfig = WebConfig()
    dicom: DicomConfig = DicomConfig()
    model: ModelConfig = ModelConfig()
    latency: LatencyConfig = LatencyConfig()
    serial: SerialConfig = SerialConfig()
    disk: DiskConfig = DiskConfig()
    export: ExportConfig = ExportConfig()


def load_config(path: Path | None, **overrides: dict[str, object]) -> Config:
    """Load and validate `path`, or the defaults. `overrides` are command-line values by table; None means unset."""
    if path and path.stat().st_size > limits.MAX_CONFIG_BYTES:
        raise EyepostError(f"{path} is over the limit of {limits.MAX_CONFIG_BYTES // limits.MIB} MiB.")
    try:
        tables = msgspec.toml.decode(path.read_text("utf-8-sig")) if path else {}
        for name, values in overrides.items():
            if isinstance(table := tables.setdefault(name, {}), dict):
                table |= {key: value for key, value in values.items() if value is not None}
        return msgspec.convert(tables, Config)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EyepostError(f"{path or 'Settings'}: {str(error).replace('`$.', '`')}") from error
