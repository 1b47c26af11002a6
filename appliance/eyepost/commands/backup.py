from pathlib import Path

import click

from eyepost.commands import OUTPUT_DIRECTORY, data_option
from eyepost.commands.passphrase import get_export_passphrase, passphrase_option, plain_option
from eyepost.commands.signals import exit_on_sigterm


@click.command()
@click.argument("destination", metavar="DEST", type=OUTPUT_DIRECTORY)
@data_option
@plain_option
@passphrase_option
def backup(destination: Path, data_directory: Path, plain: bool, passphrase_file: Path | None) -> None:
    """Back up the whole device, even while it runs."""
    from eyepost.exports.backups import create_backup
    from eyepost.exports.usb_drives import open_destination

    passphrase = get_export_passphrase(data_directory, passphrase_file, plain)
    with exit_on_sigterm(), open_destination(destination) as (directory, unmount_drive):
        backup_directory = create_backup(data_directory, directory, passphrase, unmount_drive)
    click.echo(f"Wrote and read back {backup_directory}.")
