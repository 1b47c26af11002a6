"""The audit trail: moves, clinicians' grades, changes of date and outcome, and changes to the device."""

from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from eyepost.store.database import Database
from eyepost.store.records import Change, Timestamp
from eyepost.store.row_mapping import encode_json


class AuditEntry(NamedTuple):
    recorded_at: datetime
    action: str
    actor: str
    before: Any
    after: Any


def append_entry(
    db: Database,
    change: Change,
    action: str,
    before: object,
    after: object,
    photo_id: int | None = None,
    visit_id: int | None = None,
) -> None:
    """Record `action` by `change.actor`. `before` and `after` must be JSON-serializable."""
    timestamp = change.timestamp
    db.insert_row(
        "audit",
        at=timestamp.unix_time,
        boot_id=timestamp.boot_id,
        tick=timestamp.boot_time_seconds,
        action=action,
        who=change.actor,
        photo_id=photo_id,
        visit_id=visit_id,
        before=encode_json(before),
        after=encode_json(after),
    )


def list_entries(db: Database, photo_id: int | None = None, visit_id: int | None = None) -> list[AuditEntry]:
    """Return the entries about `photo_id` or `visit_id`, oldest first."""
    return [
        AuditEntry(
            datetime.fromtimestamp(row["at"]).astimezone(),
            row["action"],
            row["who"],
            msgspec.json.decode(row["before"]),
            msgspec.json.decode(row["after"]),
        )
        for row in db.fetch_all(
            "SELECT * FROM audit WHERE photo_id = ? OR visit_id = ? ORDER BY id", photo_id, visit_id
        )
    ]


def redate_entries(db: Database, now: Timestamp) -> None:
    """Recompute the time of each entry made since this boot from `now`."""
    db.execute("UPDATE audit SET at = ? + tick WHERE boot_id = ?", now.unix_time - now.boot_time_seconds, now.boot_id)
