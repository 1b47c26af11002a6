from pathlib import Path

import click

from eyepost.commands import INPUT_DIRECTORY, data_option
from eyepost.commands.passphrase import ask_passphrase, passphrase_option
from eyepost.commands.signals import exit_on_sigterm
from eyepost.errors import EyepostError


@click.command()
@click.argument("source", metavar="BACKUP", type=INPUT_DIRECTORY)
@data_option
@passphrase_option
def restore(source: Path, data_directory: Path, passphrase_file: Path | None) -> None:
    """Restore a backup into an empty data directory."""
    from eyepost.exports.archive import ArchiveReader, find_archives, is_encrypted
    from eyepost.exports.backups import restore_backup

    archives = find_archives(source)
    if len(archives) != 1:
        raise EyepostError(f"{source} holds {len(archives)} backups and exports. Name the directory of one backup.")
    passphrase = ask_passphrase(passphrase_file) if is_encrypted(archives[0]) else None
    with exit_on_sigterm(), ArchiveReader(archives[0], passphrase) as archive:
        restore_backup(archive, data_directory)
    click.echo(f"Restored the backup of {archive.manifest.created_at} into {data_directory}.")
