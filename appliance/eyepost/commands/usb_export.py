from pathlib import Path

import click

from eyepost.commands import OUTPUT_DIRECTORY, data_option
from eyepost.commands.passphrase import get_export_passphrase, passphrase_option, plain_option
from eyepost.commands.signals import exit_on_sigterm
from eyepost.errors import EyepostError


@click.command("usb-export")
@click.argument("destination", metavar="DEST", type=OUTPUT_DIRECTORY)
@data_option
@click.option("--all", "include_all", is_flag=True, help="All results, not only those since the last export.")
@click.option("--photos", is_flag=True, help="Include the photos.")
@plain_option
@passphrase_option
def usb_export(
    destination: Path, data_directory: Path, include_all: bool, photos: bool, plain: bool, passphrase_file: Path | None
) -> None:
    """Write results onto a USB drive, or into a directory.

    DEST is a directory, or a USB drive's device such as /dev/sda1, which is mounted and unmounted for you.
    """
    from eyepost.exports.results import export_results
    from eyepost.exports.usb_drives import open_destination
    from eyepost.store.disk_reserve import is_disk_full

    passphrase = get_export_passphrase(data_directory, passphrase_file, plain)
    with exit_on_sigterm(), open_destination(destination) as (directory, unmount_drive):
        summary = export_results(data_directory, directory, passphrase, include_all, photos, unmount_drive)
    click.echo(
        f"Wrote and read back {summary.directory}. Visits: {summary.visit_count}. Photos: {summary.photo_count}."
    )
    if unmount_drive:
        click.echo("The stick is safe to remove.")
    if not summary.is_recorded:
        message = "The database cannot be written, so these results may be exported again."
        if not is_disk_full(data_directory):  # an export from a full disk is expected, and has succeeded
            raise EyepostError(message)
        click.echo(message, err=True)
    if summary.missing_count:
        raise EyepostError(
            f"{summary.missing_count} photo files are missing from the device. Their results were exported."
        )
