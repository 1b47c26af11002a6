"""The SQL that only `eyepost doctor` and `eyepost bench` run."""

import os
from collections.abc import Mapping
from datetime import date, timedelta

from eyepost.store.database import Database

_PHOTOS_PER_DAY = 100


def list_blob_paths(db: Database) -> list[str]:
    """Return the path of every stored photo file, relative to the data directory."""
    return [path for (path,) in db.fetch_all("SELECT DISTINCT json_extract(arrival, '$.original') FROM photos") if path]


def replicate_first_visit(db: Database, photo_count: int, inbox_fingerprints: Mapping[str, str]) -> None:
    """Fill a benchmark's store with `photo_count` copies of its first photo, two to a visit, over past days.

    `inbox_fingerprints`, by file name, are recorded as ingested.
    """
    with db.transaction():
        photo, visit = (dict(db.fetch_all(f"SELECT * FROM {table} LIMIT 1")[0]) for table in ("photos", "visits"))
        for index in range(photo_count):
            day = (date.today() - timedelta(1 + (photo_count - index) // _PHOTOS_PER_DAY)).isoformat()
            common = {"id": None, "uid": f"old-{index}", "day": day, "exported": 99}
            if index % 2 == 0:
                patient = {"patient": f"old{index}", "patient_key": f"old{index}", "opened_on": day, "photos": 2}
                visit_id = db.insert_row("visits", **visit | common | patient)
            db.insert_row("photos", **photo | common | {"picture": f"old-{index}", "visit_id": visit_id})
        for name, fingerprint in inbox_fingerprints.items():
            db.insert_row("inbox", path=os.fsencode(name), signature=fingerprint)


def mark_visits_unexported(db: Database, interval: int) -> None:
    """In a benchmark's store, mark every `interval`-th visit as not exported, and the rest as exported."""
    db.execute("UPDATE visits SET exported = CASE WHEN id % ? THEN revision ELSE 0 END", interval)
