"""The SQLite connection: schema migration, and transactions that are durable across a power failure."""

import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eyepost import atomic_io
from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_
from eyepost.rules.assignment import make_patient_key
from eyepost.store import disk_reserve
from eyepost.store.schema import MIGRATIONS

FILE_NAME = "eyepost.sqlite"


class StoreError(EyepostError):
    """The database cannot be read or written."""


def make_data_directory(data_directory: Path) -> None:
    """Create `data_directory` if it is missing, and restrict it to its owner."""
    atomic_io.make_directory(data_directory)
    data_directory.chmod(0o700)


def open_connection(data_directory: Path) -> tuple[sqlite3.Connection, bool]:
    """Return a connection, and whether it is read-only because the disk is full. Raises `sqlite3.Error`."""
    path = (data_directory / FILE_NAME).resolve()
    if disk_reserve.is_disk_full(data_directory):
        disk_reserve.release_slice(data_directory)
    try:
        return _connect_uri(f"{path.as_uri()}?mode=rw"), False
    except sqlite3.OperationalError:
        if not disk_reserve.is_disk_full(data_directory):
            raise
    # There is no space for the WAL index. With `readonly_shm`, SQLite builds it in memory, if both files exist.
    for suffix in ("-wal", "-shm"):
        with suppress(OSError):
            Path(f"{path}{suffix}").touch(0o600, exist_ok=False)
    return _connect_uri(f"{path.as_uri()}?mode=ro&readonly_shm=1"), True


def _connect_uri(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, timeout=20, isolation_level=None, check_same_thread=False, uri=True)
    try:
        connection.row_factory = sqlite3.Row
        connection.create_function("make_patient_key", 1, make_patient_key, deterministic=True)
        connection.executescript("PRAGMA user_version; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


class Database:
    """One connection, shared by all threads under `lock`. Every SQLite error is raised as `StoreError`."""

    def __init__(self, data_directory: Path, create: bool = False) -> None:
        self.data_directory = data_directory
        self.lock = threading.RLock()
        self._session_id = secrets.token_hex(4)
        path = data_directory / FILE_NAME
        if create:
            make_data_directory(data_directory)
            path.touch(0o600)
        elif not path.is_file():
            raise StoreError(f"{data_directory} is not an Eyepost data directory: it has no {FILE_NAME}.")
        with self._lock_connection():
            self._connection, self._is_read_only = open_connection(data_directory)
        try:
            self._apply_migrations()
        except BaseException:
            self.close()
            raise

    def execute(self, sql: str, *values: object) -> None:
        """Run one statement that returns no rows."""
        with self._lock_connection():
            self._connection.execute(sql, values).close()

    def fetch_all(self, sql: str, *values: object) -> list[sqlite3.Row]:
        """Run a query and return all its rows."""
        with self._lock_connection():
            return self._connection.execute(sql, values).fetchall()

    def fetch_scalar(self, sql: str, *values: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        return next((row[0] for row in self.fetch_all(sql, *values)), None)

    def insert_row(self, table: str, **columns: object) -> int:
        """Insert one row and return its rowid. `table` and the column names must not come from user input."""
        placeholders = ", ".join("?" * len(columns))
        return self.fetch_scalar(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders}) RETURNING rowid", *columns.values()
        )

    def update_row(self, table: str, row_id: int, **columns: object) -> None:
        """Change a photo or a visit, and advance its revision and version vector, so that it is exported again."""
        assignments = "".join(f"{column} = ?, " for column in columns)
        history = f"json_set(history, '$.s{self._session_id}', revision + 1)"
        sql = f"UPDATE {table} SET {assignments}revision = revision + 1, history = {history} WHERE id = ?"
        self.execute(sql, *columns.values(), row_id)

    def update_columns(self, table: str, row_id: int, **columns: object) -> None:
        """Like `update_row`, for a change that need not be exported."""
        assignments = ", ".join(f"{column} = ?" for column in columns)
        self.execute(f"UPDATE {table} SET {assignments} WHERE id = ?", *columns.values(), row_id)

    def get_metadata(self, key: str) -> str | None:
        """Return the value of `key` in the `meta` table, or None."""
        return self.fetch_scalar("SELECT value FROM meta WHERE key = ?", key)

    def set_metadata(self, key: str, value: str) -> None:
        """Store `value`. An unchanged value causes no write, so it cannot fail on a full disk."""
        if self.get_metadata(key) != value:
            with self.transaction():
                self.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", key, value)

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        """Commit on success and roll back on an exception. A nested call joins the outer transaction."""
        with self._lock_connection():
            if self._connection.in_transaction:
                yield
                return
            if write:
                self._prepare_write()
            self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")

    def close(self) -> None:
        with self.lock:
            self._connection.close()

    def _prepare_write(self) -> None:
        """On a full disk, free a slice of the reserve. Reopen a read-only connection once there is space."""
        if disk_reserve.is_disk_full(self.data_directory):
            disk_reserve.release_slice(self.data_directory)
        if self._is_read_only:
            if disk_reserve.is_disk_full(self.data_directory):
                raise StoreError(N_("The disk is full, so the change was not saved."))
            self._connection.close()  # first: connections in one process share the read-only WAL index
            self._connection, self._is_read_only = open_connection(self.data_directory)

    def _apply_migrations(self) -> None:
        if (version := self.fetch_scalar("PRAGMA user_version")) > len(MIGRATIONS):
            raise StoreError(
                f"{self.data_directory} was written by a newer Eyepost (schema {version}). Update Eyepost."
            )
        if self.fetch_scalar("PRAGMA journal_mode = WAL") != "wal":
            raise StoreError(
                f"{self.data_directory} is on a file system that SQLite cannot use safely. Use a local disk."
            )
        for next_version, script in enumerate(MIGRATIONS[version:], version + 1):
            with self._lock_connection():
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {next_version}; COMMIT"
                )
            atomic_io.sync_directory(self.data_directory)

    @contextmanager
    def _lock_connection(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except sqlite3.Error as error:
                raise StoreError(f"The database in {self.data_directory} failed: {error}.") from error
