from pathlib import Path

import click

from eyepost.backend_names import BACKEND_NAMES
from eyepost.commands import OUTPUT_DIRECTORY, config_option, data_option, threads_option

PORT = click.IntRange(0, 65535)


@click.command()
@data_option
@click.option("--inbox", type=OUTPUT_DIRECTORY, help="The directory that the camera writes to.")
@click.option("--port", type=PORT, help="The page's port: 8080 by default, 0 for any free one.")
@click.option("--host", help="The page's address: loopback by default. Any other needs a passphrase.")
@click.option("--dicom-port", type=PORT, help="Receive DICOM on this port, as EYEPOST.")
@click.option("--backend", type=click.Choice(BACKEND_NAMES), help="What runs the networks.")
@threads_option
@config_option
def serve(
    data_directory: Path,
    inbox: Path | None,
    port: int | None,
    host: str | None,
    dicom_port: int | None,
    backend: str | None,
    threads: int | None,
    config_file: Path | None,
) -> None:
    """Run the appliance."""
    from eyepost import service
    from eyepost.config import load_config

    config = load_config(
        config_file,
        inbox={"folder": inbox and str(inbox)},
        web={"port": port, "host": host},
        dicom={"port": dicom_port},
        model={"backend": backend, "threads": threads},
    )
    service.run_service(data_directory, config, lambda _, url: click.echo(f"Eyepost is at {url}"))
