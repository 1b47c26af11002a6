"""Read photos and visits. Every query that a page makes goes through an index."""

import json
from typing import Any

import msgspec

from eyepost.rules.assignment import Demographics, make_patient_key
from eyepost.rules.drift import DriftSample
from eyepost.rules.visit import REFERRAL_OUTCOMES
from eyepost.store.database import Database
from eyepost.store.records import Photo, Timestamp, Visit
from eyepost.store.row_mapping import decode_photo, decode_visit

_PHOTOS = "SELECT photos.*, patient FROM photos LEFT JOIN visits ON visits.id = visit_id"
_MAX_COPY_COUNT = 100
_MAX_CLOCK_ERROR_SECONDS = 600


class Queries:
    def __init__(self, db: Database) -> None:
        self.db = db

    def get_photo(self, photo_id: int | None) -> Photo | None:
        """Return the photo, or None if `photo_id` is None or unknown."""
        return next(iter(self._select_photos("WHERE photos.id = ?", photo_id)), None) if photo_id else None

    def get_visit(self, visit_id: int | None) -> Visit | None:
        """Return the visit, or None if `visit_id` is None or unknown."""
        return next(iter(self._select_visits("WHERE id = ?", visit_id)), None) if visit_id else None

    def list_newest_photos(self, limit: int) -> list[Photo]:
        return self._select_photos("ORDER BY photos.id DESC LIMIT ?", limit)

    def list_newest_visits(self, limit: int, include_visit_id: int | None = None) -> list[Visit]:
        """Return visits that have photos, and `include_visit_id` even if it has none, newest first."""
        return self._select_visits("WHERE photos > 0 OR id = ? ORDER BY id DESC LIMIT ?", include_visit_id, limit)

    def list_photos_by_visit(self, visit_id: int | None) -> list[Photo]:
        """Return the visit's photos, oldest first."""
        return self._select_photos("WHERE visit_id = ? ORDER BY photos.id", visit_id)

    def list_photos_by_hash(self, content_hash: str) -> list[Photo]:
        """Return up to `_MAX_COPY_COUNT` photos with this content hash, newest first."""
        return self._select_photos("WHERE picture = ? ORDER BY photos.id DESC LIMIT ?", content_hash, _MAX_COPY_COUNT)

    def list_photos_by_instance(self, sop_instance_uid: str | None) -> list[Photo]:
        """Return up to 10 photos with this SOP Instance UID; none for None."""
        return self._select_photos("WHERE instance = ? LIMIT 10", sop_instance_uid)

    def list_copies(self, photo: Photo) -> list[Photo]:
        """Return the other readable photos of the same picture, linked by hash or by `duplicate_of`."""
        clause = """
            WHERE photos.id != ?1 AND status != 'unreadable' AND photos.id IN (
                WITH RECURSIVE copies (id, picture, duplicate_of) AS (
                    SELECT id, picture, duplicate_of FROM photos WHERE id = ?1
                    UNION SELECT p.id, p.picture, p.duplicate_of FROM copies AS c JOIN photos AS p
                    ON p.picture = c.picture OR p.id = c.duplicate_of OR p.duplicate_of = c.id
                ) SELECT id FROM copies
            ) ORDER BY photos.id"""
        return [] if photo.result.status == "unreadable" else self._select_photos(clause, photo.id)

    def list_demographics(self, patient_id: str) -> list[Demographics]:
        """Return the DICOM demographics of the patient's undisputed photos, newest first."""
        sql = """
            SELECT json_extract(arrival, '$.demographics') FROM visits JOIN photos ON visit_id = visits.id
            WHERE patient_key = ? AND instance IS NOT NULL AND doubts NOT LIKE '%identity%'
            ORDER BY photos.id DESC LIMIT 50"""
        rows = self.db.fetch_all(sql, make_patient_key(patient_id))
        return [msgspec.json.decode(encoded, type=Demographics) for (encoded,) in rows if encoded]

    def list_visits_by_patient(self, patient_id: str) -> list[Visit]:
        """Return the visits of `patient_id`, in any letter case, latest day first."""
        return self._select_visits("WHERE patient_key = ? ORDER BY day DESC, id DESC", make_patient_key(patient_id))

    def list_visits_by_day(self, day: str, limit: int) -> list[Visit]:
        """Return the visits of `day`, then backdated ones whose photos arrived on it."""
        clause = "WHERE (day = ?1 OR opened_on = ?1) AND photos > 0 ORDER BY backdated, id DESC LIMIT ?2"
        return self._select_visits(clause, day, limit)

    def list_recall_visits(self, before_day: str, limit: int) -> list[Visit]:
        """Return incomplete visits before `before_day` whose patient has had no outcome since, newest first."""
        clause = """
            INDEXED BY visits_incomplete
            WHERE json_extract(state, '$.outcome') = 'incomplete' AND photos > 0 AND day < ? AND NOT EXISTS (
                SELECT 1 FROM visits AS later INDEXED BY visits_by_patient
                WHERE later.patient_key = visits.patient_key AND later.patient = visits.patient
                AND later.day >= visits.day AND json_extract(later.state, '$.outcome') != 'incomplete'
            ) ORDER BY day DESC LIMIT ?"""
        return self._select_visits(clause, before_day, limit)

    def search_visits(self, prefix: str, limit: int) -> list[Visit]:
        """Return visits whose patient ID starts with `prefix`, in any letter case."""
        clause = "WHERE patient_key BETWEEN ? AND ? AND photos > 0 ORDER BY patient_key, day DESC LIMIT ?"
        return self._select_visits(clause, key := make_patient_key(prefix), key + "\U0010ffff", limit)

    def list_misdated_photos(self, now: Timestamp) -> list[Photo]:
        """Return the photos received since this boot under a clock that was unconfirmed, or that `now` contradicts."""
        return self._select_photos(*_make_misdated_clause("arrival", "$.moment", now))

    def list_misdated_visits(self, now: Timestamp) -> list[Visit]:
        """Like `list_misdated_photos`, for visits."""
        return self._select_visits(*_make_misdated_clause("moment", "$", now))

    def get_next_pending_photo(self, preferred_visit_id: int | None = None) -> Photo | None:
        """Return the newest queued photo: of `preferred_visit_id` if it has any, and of the inbox backlog last."""
        in_visit = "WHERE visit_id = ? AND +status = 'pending' ORDER BY +photos.id DESC LIMIT 1"
        in_queue = "WHERE status = 'pending' ORDER BY backlog, photos.id DESC LIMIT 1"
        return next(iter(self._select_photos(in_visit, preferred_visit_id) or self._select_photos(in_queue)), None)

    def count_pending_photos(self, visit_id: int) -> int:
        return self.db.fetch_scalar("SELECT count(*) FROM photos WHERE visit_id = ? AND +status = 'pending'", visit_id)

    def list_unconfirmed_photos(self, limit: int) -> list[Photo]:
        """Return photos with an open question, newest first."""
        return self._select_photos("WHERE question IS NOT NULL ORDER BY photos.id DESC LIMIT ?", limit)

    def list_unreadable_photos(self, day: str, limit: int) -> list[Photo]:
        """Return the unreadable files received on `day` (ISO 8601)."""
        return self._select_photos("WHERE photos.day = ? AND status = 'unreadable' LIMIT ?", day, limit)

    def count_unconfirmed_photos(self, limit: int = 100) -> int:
        """Return the number of photos with an open question, capped at `limit`."""
        return self.db.fetch_scalar(
            "SELECT count(*) FROM (SELECT 1 FROM photos WHERE question IS NOT NULL LIMIT ?)", limit
        )

    def get_totals(self) -> dict[str, int]:
        """Return the `photos`, `pending`, `unexported_visits` and `unexported_photos` counts."""
        return {row["name"]: row["row_count"] for row in self.db.fetch_all("SELECT * FROM totals")}

    def count_overruns(self, day: str) -> int:
        """Return how many photos received on `day` (ISO 8601) exceeded a latency budget."""
        statuses = "('graded', 'retake', 'not_fundus', 'unreadable')"
        return self.db.fetch_scalar(
            f"SELECT count(*) FROM photos WHERE day = ? AND status IN {statuses} AND overrun = 1", day
        )

    def get_daily_statistics(self, day_count: int) -> list[dict[str, Any]]:
        """Return counts and mean latency for the latest `day_count` days that have photos, oldest first."""
        sql = f"""
            SELECT day, count(*) AS photos, 100 * avg(status IN ('retake', 'not_fundus')) AS retake_percent,
                   sum(overrun) AS overruns, coalesce(avg(latency_ms), 0) AS latency_ms,
                   (SELECT count(*) FROM visits WHERE visits.day = p.day AND visits.photos > 0) AS visits,
                   (SELECT count(*) FROM visits WHERE visits.day = p.day
                    AND json_extract(state, '$.outcome') IN {REFERRAL_OUTCOMES}) AS referrals
            FROM photos AS p GROUP BY day ORDER BY day DESC LIMIT ?"""
        return [dict(row) for row in reversed(self.db.fetch_all(sql, day_count))]

    def count_model_answers(self, first_day: str) -> dict[str, int]:
        """Return how many photos graded since `first_day` were `clear`, `uncertain` and `refer`."""
        sql = """
            SELECT CASE WHEN json_extract(result, '$.uncertain') THEN 'uncertain'
                        WHEN json_extract(result, '$.refer') THEN 'refer' ELSE 'clear' END, count(*)
            FROM photos WHERE day >= ? AND status = 'graded' GROUP BY 1"""
        return {"clear": 0, "uncertain": 0, "refer": 0} | {row[0]: row[1] for row in self.db.fetch_all(sql, first_day)}

    def get_progress(self) -> tuple[int, int]:
        """Return a value that changes whenever a photo is ingested or graded."""
        return self.db.fetch_scalar("SELECT max(id) FROM photos"), self.get_totals()["pending"]

    def list_drift_samples(self, limit: int) -> list[DriftSample]:
        """Return the drift features of the newest `limit` fundus photos, newest first."""
        sql = """SELECT json_extract(result, '$.appearance', '$.refer'), status = 'retake' FROM photos
                 WHERE status IN ('graded', 'retake') ORDER BY id DESC LIMIT ?"""
        rows = [(json.loads(row[0]), bool(row[1])) for row in self.db.fetch_all(sql, limit)]
        return [DriftSample(appearance, is_retake, refer) for (appearance, refer), is_retake in rows]

    def _select_photos(self, clause: str, *values: object) -> list[Photo]:
        return list(map(decode_photo, self.db.fetch_all(f"{_PHOTOS} {clause}", *values)))

    def _select_visits(self, clause: str, *values: object) -> list[Visit]:
        return list(map(decode_visit, self.db.fetch_all(f"SELECT * FROM visits {clause}", *values)))


def _make_misdated_clause(column: str, json_path: str, now: Timestamp) -> tuple[str, str | None, float]:
    """Return a WHERE clause on the timestamp at `json_path` in `column`, and its parameters."""
    boot_id, is_confirmed, unix_time, boot_seconds = (
        f"json_extract({column}, '{json_path}.{key}')" for key in ("boot_id", "clock_confirmed", "at", "tick")
    )
    is_contradicted = f"abs({unix_time} - {boot_seconds} - ?) > {_MAX_CLOCK_ERROR_SECONDS}"
    clause = f"WHERE {boot_id} = ? AND (NOT {is_confirmed} OR {is_contradicted})"
    return clause, now.boot_id, now.unix_time - now.boot_time_seconds
