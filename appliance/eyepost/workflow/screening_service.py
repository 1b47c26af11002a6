"""Every change to a photo, a visit or the Now page, under one lock."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date

from msgspec.structs import replace

from eyepost import config
from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_
from eyepost.result import Eye, Result
from eyepost.rules.assignment import (
    MAX_QUEUED_UNNAMED_PHOTOS,
    MIN_PLAUSIBLE_DAY,
    ActivePatient,
    IdClaim,
    assign_patient,
    is_same_patient,
)
from eyepost.rules.review import Review
from eyepost.store import audit
from eyepost.store.clock import Clock
from eyepost.store.photo_repository import PhotoRepository
from eyepost.store.records import SYSTEM_ACTOR, Change, IngestMetadata, Photo, Visit
from eyepost.workflow.change_notifier import ChangeNotifier
from eyepost.workflow.live_priority import LivePriority
from eyepost.workflow.operator_state import FirstSighting, OperatorState
from eyepost.workflow.photo_assignment import PhotoAssignment
from eyepost.workflow.photo_dating import PhotoDating

OPERATOR = "operator"
_CLOCK_STEP_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class IncomingPhoto:
    """A file that is on disk and not yet in the database."""

    metadata: IngestMetadata
    id_claim: IdClaim
    first_sighting: FirstSighting
    zip_patient_id: str | None = None
    is_single: bool = True  # False for one of several files sent together
    live_sender: str | None = None  # identifies the camera, if a patient may be waiting for this photo
    twins: Sequence[Photo] = ()  # stored photos of the same shot in another encoding
    replaced_photo_id: int | None = None
    result: Result | None = None  # set if the file is unreadable
    on_stored: Callable[[Photo], None] | None = None  # runs in the transaction that records the photo


class ScreeningService:
    """Applies the rules. Each method is one transaction, and changes the operator state only if it commits.

    The lock is the database's, so a reader inside `db.transaction` sees the state and the rows agree.
    """

    def __init__(self, repository: PhotoRepository, clock: Clock, settings: config.VisitConfig) -> None:
        self.repository, self.clock, self._settings = repository, clock, settings
        self._db, self._visits = repository.db, repository.visit_repository
        self._dating = PhotoDating(repository)
        self._assignment = PhotoAssignment(repository, self._dating)
        self._state = OperatorState()
        self._reconciled_boot_time: float | None = None
        self._reported_results: dict[int, object] = {}
        self.notifier = ChangeNotifier()
        self.priority = LivePriority()
        self.work_available = threading.Event()
        self.gate_result: tuple[int, Result] | None = None  # the ID of the photo being graded, and its gate result
        self.on_visit_finished: Callable[[Visit], None] | None = None

    def get_operator_state(self) -> OperatorState:
        """Return the current snapshot, with the idle timeout applied. It takes no lock."""
        return self._state.apply_timeout(self.clock.get_boot_time_seconds())

    def get_requested_eye(self, visit: Visit) -> Eye | None:
        """Return the eye that the page asks for next, or None if `visit` needs no photo."""
        return self.get_operator_state().get_requested_eye(visit, self._settings.max_attempts)

    def record_first_sighting(self) -> FirstSighting:
        """Capture the operator state; call it as soon as a file appears. It takes no lock."""
        return FirstSighting(self.get_operator_state(), self.clock.get_boot_time_seconds())

    def set_active_patient(self, patient_id: str | None) -> None:
        """Find or create the visit of `patient_id`, which then gets unnamed photos. None clears the screen."""
        with self._begin_change(OPERATOR) as change:
            previous = self.repository.get_visit(self._state.visit_id)
            visit = self._visits.find_or_create(patient_id, change.timestamp) if patient_id else None
            if previous and not (visit and visit.id == previous.id):
                self._set_closed(previous, True, change)
            if visit:
                visit = self._set_closed(visit, False, change)
            self._state = OperatorState.open_visit(visit, change.timestamp.boot_time_seconds)

    def finish_visit(self, visit_id: int) -> None:
        """Stop asking for a second photo of an uncertain eye; its referral stands."""
        with self._begin_change(OPERATOR, visit_id) as change:
            if visit := self.repository.get_visit(visit_id):
                self._set_closed(visit, True, change)

    def ingest_photo(self, incoming: IncomingPhoto) -> tuple[Photo, bool]:
        """Assign, store and enqueue `incoming`. Returns the photo, and whether it is new."""
        metadata, sighting = incoming.metadata, incoming.first_sighting
        with self._begin_change(SYSTEM_ACTOR) as change:
            is_single_live_photo = incoming.is_single and not metadata.is_batch
            active = self._get_active_patient(sighting.state, change)
            assignment = assign_patient(incoming.id_claim, incoming.zip_patient_id, active, is_single_live_photo)
            waited_seconds = change.timestamp.boot_time_seconds - metadata.timestamp.boot_time_seconds
            received_at = replace(  # the clock may have been set while the file was being written
                change.timestamp,
                unix_time=change.timestamp.unix_time - waited_seconds,
                boot_time_seconds=metadata.timestamp.boot_time_seconds,
            )
            metadata = replace(metadata, timestamp=received_at)
            photo, is_new = self._assignment.insert_photo(
                metadata, assignment, incoming.twins, incoming.replaced_photo_id, incoming.result
            )
            if is_new and metadata.acquired_on == change.timestamp.local.date():
                self._dating.record_camera_offset(photo)
            self.clock.record_time(change.timestamp)
            if incoming.on_stored:
                incoming.on_stored(photo)
            if photo.id == self._state.photo_id or (is_new and self._should_show(photo, sighting, change)):
                self._state = self._state.show_photo(photo, sighting.seen_at, change.timestamp.boot_time_seconds)
        if is_new and incoming.live_sender and photo.result.status == "pending":
            self.priority.enqueue_photo(photo.id, incoming.live_sender)
        self.work_available.set()
        return photo, is_new

    def get_next_live_photo(self) -> Photo | None:
        """Return the pending live photo to grade next, if there is one."""
        while (photo_id := self.priority.get_next_photo_id()) is not None:
            if (photo := self.repository.get_photo(photo_id)) and photo.result.status == "pending":
                return photo
            self.priority.remove_photo(photo_id)
        return None

    def record_gate_result(self, photo_id: int, result: Result) -> None:
        """Publish the gate's result for the photo being graded. It is not stored."""
        self.gate_result = (photo_id, result)
        self.notifier.notify_change()

    def save_result(
        self,
        photo_id: int,
        result: Result,
        gate_ms: float | None = None,
        latency_ms: float | None = None,
        overrun: bool = False,
    ) -> Photo:
        """Store the model's `result`, and the eye that the page was asking for."""
        with self._db.lock:
            photo = self._get_photo(photo_id)
            reported_visit_id = None if photo.ingest_metadata.is_backlog else photo.visit_id
            with self._begin_change(SYSTEM_ACTOR, reported_visit_id) as change:
                visit = self.repository.get_visit(photo.visit_id)
                photo = replace(photo, model_result=result, gate_ms=gate_ms, latency_ms=latency_ms, overrun=overrun)
                photo = replace(photo, requested_eye=self.get_requested_eye(visit) if visit else None)
                return self.repository.save_photo(photo, change)

    def increment_crash_count(self, photo_id: int) -> int:
        """Record that the worker crashed or timed out on `photo_id`. Returns the new count."""
        with self._begin_change(SYSTEM_ACTOR) as change:
            photo = self._get_photo(photo_id)
            return self.repository.save_photo(replace(photo, crash_count=photo.crash_count + 1), change).crash_count

    def move_photo(
        self, photo_id: int, patient_id: str | None, eye: Eye | None, actor: str = OPERATOR, revision: int | None = None
    ) -> Photo:
        """Record whose photo this is; with no `patient_id`, it counts for nobody. `revision` is the one last seen."""
        with self._db.lock:
            with self._begin_change(actor) as change:
                photo = self._get_photo(photo_id, revision)
                if patient_id and eye is None and photo.finding.refer is not None:
                    raise EyepostError(N_("Say which eye this is."))
                moved = self._assignment.move_photo(photo, patient_id, eye, change)
                self._follow_move(photo, moved, change)
            if (moved.visit_id, moved.finding) != (photo.visit_id, photo.finding):
                self._report_if_finished(moved.visit_id)
            return moved

    def answer_same_patient(self, photo_id: int, is_same: bool, revision: int | None = None) -> None:
        """Answer "Is this still ...?" for `photo_id`, and for earlier photos of its visit with that question."""
        with self._db.lock, self._begin_change(OPERATOR, self._get_photo(photo_id).visit_id) as change:
            newest = self._get_photo(photo_id, revision)
            for photo in self.repository.list_photos_by_visit(newest.visit_id):
                if photo.pending_confirmation == "same_patient" and photo.id <= photo_id:
                    answered = replace(photo, doubts=tuple(doubt for doubt in photo.doubts if doubt != "same_patient"))
                    answered = answered if is_same else self._visits.attach_photo(answered, None)
                    self._follow_move(photo, self._assignment.save_move(photo, answered, change), change)

    def set_acquisition_day(self, photo_id: int, day: date | None, revision: int | None = None) -> None:
        """Record that `photo_id`, and its visit's photos with the same camera date, were taken on `day`.

        None means the day they arrived: the camera's clock is wrong, and its offset is remembered.
        """
        with self._db.lock:
            with self._begin_change(OPERATOR) as change:
                answered = self._get_photo(photo_id, revision)
                received_on = answered.ingest_metadata.timestamp.local.date()
                if day and not MIN_PLAUSIBLE_DAY <= day.toordinal() <= received_on.toordinal():
                    raise EyepostError(N_("That date cannot be right."))
                backdated_to = day.isoformat() if day and day != received_on else None
                if backdated_to is None:
                    self._dating.record_camera_offset(answered)
                for photo in self.repository.list_photos_by_visit(answered.visit_id):
                    has_same_date = photo.ingest_metadata.acquired_on == answered.ingest_metadata.acquired_on
                    is_in_doubt = "date" in photo.doubts or photo.backdated_to
                    if has_same_date and is_in_doubt and photo.ingest_metadata.timestamp.day == received_on.isoformat():
                        self._set_photo_day(photo, backdated_to, change)
            self._report_if_finished(self._get_photo(photo_id).visit_id)

    def review_photo(self, photo_id: int, review: Review, revision: int | None = None) -> Photo:
        """Store and audit a clinician's grade. Raises EyepostError if `revision` is stale."""
        with self._db.lock, self._begin_change(review.actor, self._get_photo(photo_id).visit_id) as change:
            photo = self._get_photo(photo_id, revision)
            if photo.result.status not in ("graded", "retake"):
                raise EyepostError(N_("Only a fundus photo that has been checked can be given a grade."))
            before = photo.review or {"grade": photo.result.grade, "macular_risk": photo.result.macular_risk}
            audit.append_entry(self._db, change, "review", before, review, photo_id)
            return self.repository.save_photo(replace(photo, review=review), change)

    def set_clock(self, unix_time: float) -> None:
        """Set or confirm the time, and re-date what was recorded since this boot."""
        with self._db.lock:
            before = self.clock.get_timestamp()
            self.clock.set_time(unix_time)
            self.record_device_change("clock", before.unix_time, unix_time)
            self._reconciled_boot_time = None
            self.reconcile_clock()

    def reconcile_clock(self) -> None:
        """Re-date this boot's records if the clock has been confirmed or stepped, as by network time."""
        with self._db.lock:
            now, previous = self.clock.get_timestamp(), self._reconciled_boot_time
            boot_time = now.unix_time - now.boot_time_seconds
            if not now.clock_confirmed:
                self._reconciled_boot_time = None
            elif previous is None or abs(boot_time - previous) > _CLOCK_STEP_SECONDS:
                with self._begin_change(SYSTEM_ACTOR) as change:
                    self._dating.redate_boot(change)
                    self._follow_active_patient(change)
                self._reconciled_boot_time = boot_time

    def record_device_change(self, action: str, before: object, after: object) -> None:
        """Append an operator's change to the device to the audit trail."""
        with self._begin_change(OPERATOR) as change:
            audit.append_entry(self._db, change, action, before, after)

    @contextmanager
    def _begin_change(self, actor: str, reported_visit_id: int | None = None) -> Iterator[Change]:
        """Run one transaction, then notify; report `reported_visit_id` if the change gave it a new result."""
        with self._db.lock:
            self._state = previous_state = self.get_operator_state()
            before = self.repository.get_visit(reported_visit_id)
            try:
                with self._db.transaction():
                    yield Change(self.clock.get_timestamp(), actor)
            except BaseException:
                self._state = previous_state
                raise
            if before and (after := self.repository.get_visit(before.id)) and after.state != before.state:
                self._report_if_finished(after.id)
        self.notifier.notify_change()

    def _get_photo(self, photo_id: int, expected_revision: int | None = None) -> Photo:
        if (photo := self.repository.get_photo(photo_id)) is None:
            raise EyepostError(N_("There is no such photo."))
        if expected_revision not in (None, photo.revision):
            raise EyepostError(N_("This photo changed after the page was shown. Look at it again."))
        return photo

    def _get_active_patient(self, state_at_sighting: OperatorState, change: Change) -> ActivePatient | None:
        if state_at_sighting.patient_id is None:
            return None
        is_still_active = state_at_sighting.activation_id == self._state.activation_id
        return ActivePatient(state_at_sighting.patient_id, is_still_active and self._is_expecting_photo(change))

    def _is_expecting_photo(self, change: Change) -> bool:
        """Return whether a person opened the active visit, and it needs a photo or has had none since."""
        state = self._state
        if state.patient_id is None or state.state_at_opening is None:
            return False
        visit = self._visits.find_visit(state.patient_id, change.timestamp)
        if visit is None or not state.has_new_photo:
            return True
        is_below_queue_limit = self.repository.count_pending_photos(visit.id) < MAX_QUEUED_UNNAMED_PHOTOS
        return is_below_queue_limit and self.get_requested_eye(visit) is not None

    def _should_show(self, photo: Photo, sighting: FirstSighting, change: Change) -> bool:
        """Show a photo unless it predates what is shown, or is backlog and the active patient needs a photo."""
        if photo.visit_id is not None and photo.visit_id == self._state.visit_id:
            return True
        shown = self.repository.get_visit(self._state.visit_id)
        is_cleared = shown is not None and shown.state.outcome == "no_referral"
        is_interrupting = photo.ingest_metadata.is_backlog and not is_cleared and self._is_expecting_photo(change)
        return sighting.seen_at >= self._state.shown_since and not is_interrupting

    def _follow_move(self, before: Photo, after: Photo, change: Change) -> None:
        """Make the corrected patient active if the move took the latest or the only photo on the screen."""
        state, now = self._state, change.timestamp.boot_time_seconds
        source = self.repository.get_visit(before.visit_id)
        is_source_emptied = source is not None and source.id == state.visit_id and not source.photo_count
        if before.id != state.photo_id and not is_source_emptied:
            shown = self.repository.get_photo(state.photo_id)
            if shown and shown.visit_id != state.visit_id:  # withdrawn as a copy of `before`
                self._state = dataclasses.replace(state, photo_id=None)
        elif after.is_withdrawn or (before.pending_confirmation == "duplicate" and after.visit_id != state.visit_id):
            self._state = dataclasses.replace(state, photo_id=None)  # the active patient has not changed
        elif after.patient is None:
            self._state = dataclasses.replace(state.show_photo(after, now, now), suggested_patient_id=None)
        elif (is_same_patient(after.patient, state.patient_id) and state.state_at_opening) or (
            after.ingest_metadata.is_batch or after.backdated_to
        ):
            self._state = state.show_photo(after, now, now)
        else:
            opened = OperatorState.open_visit(self.repository.get_visit(after.visit_id), now)
            self._state = opened.show_photo(after, now, now)

    def _follow_active_patient(self, change: Change) -> None:
        """Point the screen at the visit that its photo or patient belongs to after regrouping."""
        state = self._state
        if photo := self.repository.get_photo(state.photo_id):
            self._state = dataclasses.replace(state, visit_id=photo.visit_id, patient_id=photo.patient)
        elif state.patient_id:
            visit = self._visits.find_or_create(state.patient_id, change.timestamp)
            self._state = dataclasses.replace(state, visit_id=visit.id, patient_id=visit.patient)

    def _set_photo_day(self, photo: Photo, backdated_to: str | None, change: Change) -> None:
        """An unnamed photo from an earlier day is not the active patient's, so it loses its patient."""
        received_on = photo.ingest_metadata.timestamp.day
        days = ({"day": day or received_on} for day in (photo.backdated_to, backdated_to))
        audit.append_entry(self._db, change, "date", next(days), next(days), photo.id)
        doubts = tuple(doubt for doubt in photo.doubts if doubt != "date")
        dated = replace(photo, doubts=doubts, backdated_to=backdated_to, is_date_confirmed=True)
        if backdated_to and photo.patient_source == "active_visit":
            dated = self._assignment.save_move(photo, self._visits.attach_photo(dated, None), change)
        else:
            dated = self.repository.save_photo(self._visits.attach_photo(dated, photo.patient), change)
        if photo.id == self._state.photo_id:
            now = change.timestamp.boot_time_seconds
            self._state = self._state.show_photo(dated, now, now)

    def _set_closed(self, visit: Visit, is_closed: bool, change: Change) -> Visit:
        """Save the flag only if it changes the state, that is, if an eye is uncertain."""
        updated = self._visits.apply_findings(replace(visit, is_closed=is_closed))
        if updated.state.outcome != visit.state.outcome or (updated.state == visit.state and not visit.is_closed):
            return visit
        self._visits.save_visit(updated, change)
        return updated

    def _report_if_finished(self, visit_id: int | None) -> None:
        """Call `on_visit_finished` once for each distinct final result of a visit."""
        visit = self.repository.get_visit(visit_id)
        if not (visit and self.on_visit_finished and visit.state.finished) or visit.is_backdated:
            return
        eyes = (visit.state.right, visit.state.left)
        result = (visit.due_on, *((eye.outcome, eye.grade_range, eye.macular_risk) for eye in eyes))
        if self.get_requested_eye(visit) is None and self._reported_results.get(visit.id) != result:
            self._reported_results[visit.id] = result
            self.on_visit_finished(visit)
