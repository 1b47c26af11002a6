"""`eyepost passphrase`, and how other commands obtain the export passphrase."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from eyepost.commands import INPUT_FILE, data_option
from eyepost.errors import EyepostError
from eyepost.exports import passphrases

if TYPE_CHECKING:
    from eyepost.exports.archive import ArchiveReader

passphrase_option = click.option(
    "--passphrase-file", type=INPUT_FILE, help="A file whose first line is the passphrase."
)
passphrases_option = click.option(
    "--passphrase-file",
    "passphrase_files",
    type=INPUT_FILE,
    multiple=True,
    help="Repeat it if posts differ in passphrase.",
)
plain_option = click.option("--plain", is_flag=True, help="Do not encrypt: whoever finds the drive can read it.")


@click.command()
@click.argument("purpose", type=click.Choice(["page", "export"]))
@data_option
@passphrase_option
def passphrase(purpose: str, data_directory: Path, passphrase_file: Path | None) -> None:
    """Set the passphrase for the page, or for exports."""
    from werkzeug.security import generate_password_hash

    from eyepost.store import secrets

    check_passphrase = passphrases.check_min_length if purpose == "page" else passphrases.check_archive_passphrase
    new_passphrase = check_passphrase(ask_passphrase(passphrase_file, confirm=True))
    if purpose == "page":
        secrets.write_secret(data_directory, "page-passphrase-hash", generate_password_hash(new_passphrase))
    else:
        secrets.write_secret(data_directory, "export-passphrase", new_passphrase)
    click.echo(f"The {purpose} passphrase is set.")


def ask_passphrase(file: Path | None, confirm: bool = False, stored: str | None = None) -> str:
    """Return the passphrase from `file`, the environment, `stored` or a prompt, in that order.

    It is never a command-line argument, which other users can read.
    """
    if file:
        return file.read_text("utf-8-sig", "replace").partition("\n")[0]
    if preset_passphrase := os.environ.get("EYEPOST_PASSPHRASE") or stored:
        return preset_passphrase
    if not sys.stdin.isatty():
        raise click.UsageError("A passphrase is needed. Give --passphrase-file, or set EYEPOST_PASSPHRASE.")
    return click.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm, err=True)


def get_export_passphrase(data_directory: Path, file: Path | None, plain: bool) -> str | None:
    """Return the validated passphrase for an export or backup; None if `plain`."""
    from eyepost.store import secrets
    from eyepost.store.database import Database

    Database(data_directory).close()  # a wrong data directory is reported before any prompt
    if plain:
        return None
    stored = secrets.read_secret(data_directory, "export-passphrase")
    try:
        export_passphrase = ask_passphrase(file, True, stored)
    except click.UsageError as error:
        advice = " `eyepost passphrase export` stores one on the device; --plain does without."
        raise click.UsageError(error.message + advice) from error
    if export_passphrase != stored:
        return passphrases.check_archive_passphrase(export_passphrase)
    if not passphrases.is_portable(export_passphrase):  # stored by an earlier release; `merge` and `restore` accept it
        click.echo(passphrases.NOT_PORTABLE_WARNING, err=True)
    return export_passphrase


def find_exports(paths: Iterable[Path]) -> list[Path]:
    """Return the archive directories under `paths`. Raises `EyepostError` for a path that has none."""
    from eyepost.exports.archive import find_archives

    directories = []
    for path in paths:
        if not (archives := find_archives(path)):
            raise EyepostError(f"There is no export in {path}.")
        directories += archives
    return directories


def make_archive_opener(directories: Sequence[Path], files: Sequence[Path]) -> Callable[[Path], "ArchiveReader"]:
    """Return a function that opens an archive with each passphrase in turn. Prompts only if one is encrypted."""
    from eyepost.exports.archive import ArchiveReader, WrongPassphraseError, is_encrypted

    sources: Sequence[Path | None] = files or (None,)
    *other_passphrases, last_passphrase = map(ask_passphrase, sources) if any(map(is_encrypted, directories)) else [""]

    def open_archive(directory: Path) -> ArchiveReader:
        for candidate in other_passphrases:
            with suppress(WrongPassphraseError):
                return ArchiveReader(directory, candidate)
        return ArchiveReader(directory, last_passphrase)

    return open_archive
