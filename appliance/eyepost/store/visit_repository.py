"""Find or create a patient's visit, and keep its outcome in step with its photos."""

import uuid
from datetime import date, timedelta

import msgspec
from msgspec.structs import replace

from eyepost import config
from eyepost.rules.assignment import MIDNIGHT_GRACE_SECONDS
from eyepost.rules.follow_up import compute_days_until_due
from eyepost.rules.visit import Finding, VisitState, compute_visit_state
from eyepost.store import audit, journal
from eyepost.store.queries import Queries
from eyepost.store.records import Change, Photo, Timestamp, Visit
from eyepost.store.row_mapping import encode_visit


class VisitRepository:
    """Transactional writes to visits."""

    def __init__(self, queries: Queries, settings: config.VisitConfig) -> None:
        self._queries, self._db, self._settings = queries, queries.db, settings

    def find_visit(
        self, patient_id: str, timestamp: Timestamp, backdated_to: str | None = None, has_camera_date: bool = False
    ) -> Visit | None:
        """Return the first visit that a photo received at `timestamp` belongs to.

        Photos an unknown time apart, or that the camera dates on different days, belong to separate visits.
        Version 1 stored IDs that differ only in case as two patients, so an exact match is preferred.
        """

        def is_match(visit: Visit) -> bool:
            if backdated_to:
                return visit.has_valid_day and visit.day == backdated_to
            seconds = timestamp.get_seconds_from(visit.opened_at)
            if visit.is_backdated or seconds is None or seconds >= self._settings.hours * 3600:
                return False
            return not has_camera_date or visit.day == timestamp.day or seconds < MIDNIGHT_GRACE_SECONDS

        visits = filter(is_match, self._queries.list_visits_by_patient(patient_id))
        return min(
            visits, key=lambda visit: (visit.patient != patient_id or not visit.photo_count, visit.id), default=None
        )

    def find_or_create(
        self, patient_id: str, timestamp: Timestamp, backdated_to: str | None = None, has_camera_date: bool = False
    ) -> Visit:
        """Return the result of `find_visit`, or else insert a visit.

        A new visit takes the letter case of the patient's stored ID, unless `patient_id` is itself stored.
        """
        with self._db.transaction():
            if visit := self.find_visit(patient_id, timestamp, backdated_to, has_camera_date):
                return visit
            spellings = [
                other.patient for other in self._queries.list_visits_by_patient(patient_id) if other.photo_count
            ]
            visit = Visit(
                uid=str(uuid.uuid4()),
                patient=patient_id if patient_id in spellings or not spellings else spellings[0],
                opened_at=timestamp,
                day=backdated_to or timestamp.day,
                is_backdated=backdated_to is not None,
                state=compute_visit_state([], self._settings.max_attempts),
            )
            return replace(visit, id=self._db.insert_row("visits", **encode_visit(visit)))

    def attach_photo(self, photo: Photo, patient_id: str | None) -> Photo:
        """Return `photo`, not yet saved, in the visit of `patient_id` that matches its date."""
        if patient_id is None:
            return replace(photo, patient=None, visit_id=None)
        metadata = photo.ingest_metadata
        visit = self.find_or_create(patient_id, metadata.timestamp, photo.backdated_to, bool(metadata.acquired_on))
        return replace(photo, patient=visit.patient, visit_id=visit.id)

    def recompute_outcome(self, visit_id: int | None, change: Change) -> None:
        """Recompute the visit's state from its photos and save it. None is ignored."""
        if visit := self._queries.get_visit(visit_id):
            self.save_visit(self.apply_findings(visit), change)

    def apply_findings(self, visit: Visit) -> Visit:
        """Return `visit`, not yet saved, with the state and due date that its photos give."""
        rows = self._db.fetch_all("SELECT finding, count(*) FROM photos WHERE visit_id = ? GROUP BY finding", visit.id)
        findings = []
        for encoded, count in rows:
            finding = msgspec.json.decode(encoded, type=Finding)
            # Only a graded photo takes part in a mean; more than `max_attempts` copies of any other change nothing.
            findings += [finding] * (min(count, self._settings.max_attempts) if finding.grade is None else count)
        state = compute_visit_state(findings, self._settings.max_attempts, visit.is_closed)
        return replace(self.apply_state(visit, state), photo_count=sum(count for _, count in rows))

    def apply_state(self, visit: Visit, state: VisitState) -> Visit:
        """Return `visit`, not yet saved, with `state` and the due date that follows from it."""
        days = compute_days_until_due(state, self._settings)
        due_on = (date.fromisoformat(visit.day) + timedelta(days)).isoformat() if days and visit.has_valid_day else None
        return replace(visit, state=state, due_on=due_on)

    def save_visit(self, visit: Visit, change: Change) -> None:
        """Update `visit`, and record any change of its outcome in the audit trail."""
        with self._db.transaction():
            before = self._db.fetch_scalar("SELECT json_extract(state, '$.outcome') FROM visits WHERE id = ?", visit.id)
            if before != visit.state.outcome:
                outcomes = ({"outcome": before}, {"outcome": visit.state.outcome})
                audit.append_entry(self._db, change, "outcome", *outcomes, visit_id=visit.id)
            self._db.update_row("visits", visit.id, **encode_visit(visit))
            stored = self._queries.get_visit(visit.id)
            assert stored
            journal.append_visit(self._db.data_directory, stored, self._db.get_metadata("device") or "")
