"""Convert between SQLite rows and the `Photo` and `Visit` records."""

import sqlite3
from typing import Any

import msgspec

from eyepost.rules.assignment import make_patient_key
from eyepost.store.records import Photo, Visit

# Each maps a column to the record's stored field name. JSON columns hold nested values.
_PHOTO_COLUMNS = {
    "uid": "uid",
    "visit_id": "visit_id",
    "eye": "stated_eye",
    "requested_eye": "requested_eye",
    "backdated_to": "backdated_to",
    "confirmed": "confirmed",
    "eye_confirmed": "is_eye_confirmed",
    "date_confirmed": "is_date_confirmed",
    "duplicate_of": "duplicate_of",
    "deaths": "crash_count",
    "gate_ms": "gate_ms",
    "latency_ms": "latency_ms",
    "overrun": "overrun",
    "arrival": "arrival",
    "doubts": "doubts",
    "review": "review",
    "result": "model_result",
}
_VISIT_COLUMNS = {
    "uid": "uid",
    "patient": "patient",
    "day": "day",
    "backdated": "is_backdated",
    "closed": "is_closed",
    "due_on": "due_on",
    "photos": "photo_count",
    "moment": "opened_at",
    "state": "state",
}
_MANAGED_COLUMNS = {name: name for name in ("id", "revision", "history")}  # written by `Database.update_row`
_JSON_COLUMNS = {"arrival", "doubts", "review", "result", "moment", "state", "history"}


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decode_photo(row: sqlite3.Row | dict[str, Any]) -> Photo:
    """Convert a row of `photos`, optionally joined with its visit's `patient`."""
    return msgspec.convert(_decode_fields(row, _PHOTO_COLUMNS | {"patient": "patient"}), Photo, strict=False)


def decode_visit(row: sqlite3.Row | dict[str, Any]) -> Visit:
    return msgspec.convert(_decode_fields(row, _VISIT_COLUMNS), Visit, strict=False)


def encode_photo(photo: Photo) -> dict[str, object]:
    """Return the columns of `photo`, with those derived from it for the indexes."""
    metadata = photo.ingest_metadata
    return _encode_fields(photo, _PHOTO_COLUMNS) | {
        "picture": metadata.content_hash,
        "instance": metadata.sop_instance_uid,
        "day": metadata.timestamp.day,
        "backlog": metadata.is_backlog,
        "status": photo.model_result.status,
        "question": photo.pending_confirmation,
        "finding": encode_json(photo.finding),
    }


def encode_visit(visit: Visit) -> dict[str, object]:
    """Return the columns of `visit`, with those derived from it for the indexes."""
    derived = {"patient_key": make_patient_key(visit.patient), "opened_on": visit.opened_at.day}
    return _encode_fields(visit, _VISIT_COLUMNS) | derived


def _decode_fields(row: sqlite3.Row | dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """A column that is NULL or absent leaves its field at the default."""
    values = dict(row)
    return {
        name: msgspec.json.decode(value) if column in _JSON_COLUMNS else value
        for column, name in (columns | _MANAGED_COLUMNS).items()
        if (value := values.get(column)) is not None
    }


def _encode_fields(record: Photo | Visit, columns: dict[str, str]) -> dict[str, object]:
    fields = msgspec.to_builtins(record)
    return {
        column: encode_json(fields[name]) if column in _JSON_COLUMNS and fields[name] is not None else fields[name]
        for column, name in columns.items()
    }
