"""Back up a whole device while it runs, and restore a backup into an empty data directory."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from eyepost import atomic_io
from eyepost.errors import EyepostError
from eyepost.exports.archive import ArchiveReader
from eyepost.exports.archive_writer import MemberSource, write_archive
from eyepost.exports.transfers import COMMAND_LINE_ACTOR, begin_transfer
from eyepost.store import inbox_index, journal
from eyepost.store.database import FILE_NAME, Database, make_data_directory
from eyepost.store.export_queries import UNFINISHED_JOBS_KEY, dump_database, load_database_dump

_DUMP_NAME = "eyepost.sql"  # a version 1 backup holds the database file instead
_FILE_PATTERNS = ("photos/*/[!.]*", "bundles/*.eyepost", "bundles/choice.json", "trusted-keys/*.pub", journal.FILE_NAME)
_SECRETS_PATTERN = "secrets/[!.]*"


def create_backup(
    data_directory: Path,
    destination: Path,
    passphrase: str | None,
    unmount_drive: Callable[[], None] | None = None,
    actor: str = COMMAND_LINE_ACTOR,
) -> Path:
    """Write a backup into `destination` and return its path. Secrets are included only if it is encrypted."""
    options = {"destination": ascii(str(destination))[1:-1], "encrypted": bool(passphrase)}
    with begin_transfer(data_directory, "backup", actor, **options) as transfer:
        for path in list(data_directory.glob(f"tmp????????/{FILE_NAME}")):  # left by a stopped version 1 backup
            shutil.rmtree(path.parent, ignore_errors=True)
        members = _iterate_members(data_directory, include_secrets=bool(passphrase))
        directory = write_archive(destination, transfer.manifest, members, passphrase)
        transfer.result = {"name": directory.name}
        if unmount_drive:
            unmount_drive()
    return directory


def _iterate_members(data_directory: Path, include_secrets: bool) -> Iterator[tuple[str, MemberSource]]:
    """The database comes first, so that every photo that it names exists when the files are listed."""
    yield _DUMP_NAME, partial(dump_database, data_directory)
    for pattern in (*_FILE_PATTERNS, *([_SECRETS_PATTERN] if include_secrets else [])):
        for path in data_directory.glob(pattern):
            yield path.relative_to(data_directory).as_posix(), path


def restore_backup(archive: ArchiveReader, data_directory: Path) -> None:
    """Create `data_directory` atomically from `archive`. It must be absent or empty."""
    if archive.manifest.kind != "backup":
        raise EyepostError("That is an export, not a backup.")
    if data_directory.exists() and any(data_directory.iterdir()):
        raise EyepostError(f"{data_directory} is not empty. Move it aside first; nothing is ever restored over data.")
    staging = data_directory.resolve().with_name(f".{data_directory.name}{atomic_io.PARTIAL_SUFFIX}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        make_data_directory(staging)
        for name in archive.manifest.hashes:
            with atomic_io.open_atomic(staging / name, 0o600) as file:
                archive.copy_member(name, file)
        if (dump_path := staging / _DUMP_NAME).exists():
            load_database_dump(dump_path, staging)
            dump_path.unlink()
        with closing(Database(staging)) as db:  # the snapshot was taken while this backup was still running
            db.set_metadata(UNFINISHED_JOBS_KEY, "")
            db.set_metadata("last_backup", archive.manifest.created_at)
            inbox_index.clear_device_paths(db)
        atomic_io.sync_directory(staging)
        atomic_io.rename_durably(staging, data_directory.resolve())
    finally:
        shutil.rmtree(staging, ignore_errors=True)
