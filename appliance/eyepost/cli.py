"""The `eyepost` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

import importlib
import logging
from importlib.metadata import entry_points
from typing import Any

import click

from eyepost.errors import EyepostError

_BUILT_IN_COMMANDS = (
    "grade",
    "serve",
    "demo",
    "usb-export",
    "merge",
    "backup",
    "restore",
    "passphrase",
    "bundle",
    "doctor",
    "bench",
)
_EXTRAS_BY_MODULE = {
    **dict.fromkeys(("fastdrs", "fundus_image_toolbox"), "open-parts"),
    **dict.fromkeys(("sklearn", "scipy", "matplotlib", "openpyxl", "onnx", "onnx_ir"), "evaluate"),
    **dict.fromkeys(("torch", "torchvision", "timm", "safetensors"), "toolchain"),
}


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_BUILT_IN_COMMANDS, *sorted(entry_points(group="eyepost.commands").names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _BUILT_IN_COMMANDS:
            name = cmd_name.replace("-", "_")
            return getattr(importlib.import_module(f"eyepost.commands.{name}"), name)
        return next((entry.load() for entry in entry_points(group="eyepost.commands", name=cmd_name)), None)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EyepostError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click exits quietly when stdout is closed
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}" if error.filename else str(error)
            ) from error
        except ModuleNotFoundError as error:
            if (extra := _EXTRAS_BY_MODULE.get((error.name or "").partition(".")[0])) is None:
                raise
            if ctx.invoked_subcommand in ("train", "calibrate", "export"):
                extra = "toolchain"
            elif ctx.invoked_subcommand == "bench" and extra == "toolchain":
                extra = "open-parts"
            advice = f'In Eyepost\'s source directory, run: pip install ".[{extra}]"'
            raise click.ClickException(f"This command needs the '{extra}' extra. {advice}") from error


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="eyepost")
def main() -> None:
    """Offline diabetic-retinopathy screening."""
    handler = logging.StreamHandler()
    # Other libraries' log lines can quote file names, addresses and DICOM tags, and so name a patient.
    handler.addFilter(lambda record: record.name.startswith("eyepost"))
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[handler], force=True)
    for package in ("eyepost", "eyepost_calibration", "eyepost_export", "eyepost_training"):
        logging.getLogger(package).setLevel(logging.INFO)
