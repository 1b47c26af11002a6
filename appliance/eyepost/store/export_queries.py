"""Stream records and the whole database out of the store, and mark records as exported."""

import io
import itertools
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Literal

from eyepost.store.database import FILE_NAME, Database, StoreError, open_connection
from eyepost.store.queries import Queries
from eyepost.store.records import Photo, Visit

UNFINISHED_JOBS_KEY = "unfinished_jobs"  # metadata: the kinds of job that are running or have failed
_READ_BATCH_SIZE = 500
_WRITE_BATCH_SIZE = 200  # rows per transaction: a live photo waits for at most one
_WRITE_PAUSE_SECONDS = 0.03  # SQLite's lock is not fair; a waiting writer polls for it


class ExportQueries(Queries):
    """Iterate inside one read transaction, so that visits and photos agree."""

    def iterate_visits(self, include_exported: bool) -> Iterator[Visit]:
        """Yield the new or changed visits in ID order, omitting one that lost all its photos before any export."""
        clause = f"WHERE id > ? AND {_make_due_condition(include_exported)} AND (photos > 0 OR exported > 0)"
        last_id = 0
        while visits := self._select_visits(f"{clause} ORDER BY id LIMIT ?", last_id, _READ_BATCH_SIZE):
            yield from visits
            last_id = visits[-1].id

    def iterate_unassigned_photos(self, include_exported: bool) -> Iterator[Photo]:
        """Yield the new or changed photos that have no visit, in ID order."""
        sql = f"SELECT id FROM photos WHERE visit_id IS NULL AND {_make_due_condition(include_exported)} ORDER BY id"
        return filter(None, (self.get_photo(photo_id) for (photo_id,) in self.db.fetch_all(sql)))

    def mark_exported(self, table: Literal["visits", "photos"], revisions: Iterable[tuple[int, int]]) -> None:
        """Record each (row ID, revision) as exported. A row that changed after it was read stays unexported."""
        for batch in itertools.batched(revisions, _WRITE_BATCH_SIZE):
            with self.db.transaction():
                for row_id, revision in batch:
                    self.db.execute(
                        f"UPDATE {table} SET exported = ? WHERE id = ? AND exported < ?", revision, row_id, revision
                    )
            time.sleep(_WRITE_PAUSE_SECONDS)


def _make_due_condition(include_exported: bool) -> str:
    return "1" if include_exported else "revision > exported"


def dump_database(data_directory: Path, file: IO[bytes]) -> None:
    """Write one snapshot of the database to `file` as SQL. It blocks no writer and needs no disk space."""
    try:
        with closing(open_connection(data_directory)[0]) as connection:
            connection.execute("BEGIN")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            statements = itertools.chain(connection.iterdump(), [f"PRAGMA user_version = {version};"])
            for batch in itertools.batched(statements, _READ_BATCH_SIZE):
                file.write("".join(f"{statement}\n" for statement in batch).encode())
    except sqlite3.Error as error:
        raise StoreError(f"The database in {data_directory} failed: {error}.") from error


def load_database_dump(dump_path: Path, data_directory: Path) -> None:
    """Create the database in `data_directory`, which must have none, from the output of `dump_database`."""
    (path := data_directory / FILE_NAME).touch(0o600)
    try:
        with (
            closing(sqlite3.connect(path, isolation_level=None)) as connection,
            io.TextIOWrapper(dump_path.open("rb"), "utf-8", newline="\n") as lines,
        ):
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # so that the dump can write to no other file
            statement = ""
            for line in lines:
                if sqlite3.complete_statement(statement := statement + line):
                    connection.execute(statement)
                    statement = ""
    except (sqlite3.Error, ValueError) as error:
        raise StoreError(f"The backup's database cannot be loaded: {error}.") from error
    Database(data_directory).close()
