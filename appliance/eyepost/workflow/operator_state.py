"""What the Now page shows. Its patient is, by construction, the one who gets the next unnamed photo."""

import math
import uuid
from dataclasses import dataclass, field, replace

from eyepost.result import EYES, Eye
from eyepost.rules.assignment import is_same_patient
from eyepost.rules.visit import VisitState
from eyepost.store.records import Photo, Visit

_IDLE_TIMEOUT_SECONDS = 20 * 60


@dataclass(frozen=True)
class OperatorState:
    """An immutable snapshot. Times are boot-clock seconds. The default shows nobody."""

    patient_id: str | None = None
    visit_id: int | None = None
    photo_id: int | None = None  # the latest photo shown
    activation_id: uuid.UUID = field(default_factory=uuid.uuid4)  # replaced whenever the patient changes
    state_at_opening: VisitState | None = None  # None unless a person opened the visit
    has_new_photo: bool = False  # since the visit was opened
    suggested_patient_id: str | None = None  # who was active before an unassigned photo took the screen
    shown_since: float = -math.inf  # when the newest file shown first appeared, or the operator last chose
    last_activity: float = math.inf

    @classmethod
    def open_visit(cls, visit: Visit | None, now: float) -> "OperatorState":
        """Return the state after a person has chosen `visit`, or with None has cleared the screen."""
        if visit is None:
            return cls(shown_since=now)
        return cls(visit.patient, visit.id, state_at_opening=visit.state, shown_since=now, last_activity=now)

    def show_photo(self, photo: Photo, first_seen: float, now: float) -> "OperatorState":
        """Return the state with `photo` and its visit on the screen."""
        state = self
        if not is_same_patient(photo.patient, self.patient_id):
            suggestion = None if photo.patient else self.patient_id or self.suggested_patient_id
            state = OperatorState(suggested_patient_id=suggestion)
        return replace(
            state,
            patient_id=photo.patient,
            visit_id=photo.visit_id,
            photo_id=photo.id,
            has_new_photo=True,
            shown_since=max(self.shown_since, first_seen),
            last_activity=now,
        )

    def apply_timeout(self, now: float) -> "OperatorState":
        """Return an empty state if nothing has happened for `_IDLE_TIMEOUT_SECONDS`."""
        if now - self.last_activity > _IDLE_TIMEOUT_SECONDS:
            return OperatorState(activation_id=uuid.UUID(int=0), shown_since=self.shown_since)
        return self

    def get_requested_eye(self, visit: Visit, max_attempts: int) -> Eye | None:
        """Return the eye to ask for. Reopening a visit gives each ungradable eye `max_attempts` more."""
        if eye := visit.state.get_requested_eye():
            return eye
        if self.state_at_opening and visit.id == self.visit_id:
            for eye in EYES:
                before, current = self.state_at_opening.get_eye_state(eye), visit.state.get_eye_state(eye)
                new_attempt_count = current.failed_attempt_count - before.failed_attempt_count
                if before.outcome == current.outcome == "ungradable" and new_attempt_count < max_attempts:
                    return eye
        return None


@dataclass(frozen=True)
class FirstSighting:
    """The operator state at the boot-clock time `seen_at`, when a file first appeared."""

    state: OperatorState
    seen_at: float
