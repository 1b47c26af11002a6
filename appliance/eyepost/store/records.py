"""Photos and visits as they are stored. `msgspec.field(name=...)` gives a field's stored name."""

from datetime import date, datetime
from typing import Any, Literal

import msgspec
from msgspec import field

from eyepost.metadata.date_parser import parse_dates
from eyepost.result import Eye, Result
from eyepost.rules.assignment import (
    Demographics,
    Doubt,
    PatientSource,
    PendingConfirmation,
    has_laterality_doubt,
    select_pending_confirmation,
)
from eyepost.rules.review import Review, apply_review
from eyepost.rules.visit import Finding, VisitState, make_finding

IntakeRoute = Literal["folder", "dicom", "upload"]
VersionVector = dict[str, int]  # for each database session that changed a row, the revision that it reached


class Timestamp(msgspec.Struct, frozen=True):
    """A reading of both the settable clock and the boot clock."""

    unix_time: float = field(name="at")
    clock_valid: bool = field(name="trusted")  # the date was plausible
    daemon_run_id: str = field(name="run")
    boot_time_seconds: float = field(name="tick")
    boot_id: str | None = None
    clock_confirmed: bool = True  # by a battery-backed clock, network time or the operator

    @property
    def local(self) -> datetime:
        return datetime.fromtimestamp(self.unix_time).astimezone()

    @property
    def day(self) -> str:
        return self.local.date().isoformat()

    def get_seconds_from(self, other: "Timestamp") -> float | None:
        """Return the absolute difference, or None if a reboot with a doubtful clock lies between."""
        if self.daemon_run_id == other.daemon_run_id or (self.boot_id and self.boot_id == other.boot_id):
            return abs(self.boot_time_seconds - other.boot_time_seconds)
        is_comparable = all(timestamp.clock_valid and timestamp.clock_confirmed for timestamp in (self, other))
        return abs(self.unix_time - other.unix_time) if is_comparable else None


class IngestMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """How a photo arrived, and what was known about it then."""

    file: str
    source: IntakeRoute
    timestamp: Timestamp = field(name="moment")
    blob_path: str | None = field(default=None, name="original")  # None if the file was too large to keep
    content_hash: str = field(name="picture")
    sop_instance_uid: str | None = field(default=None, name="instance")
    patient: str | None = None
    patient_source: PatientSource | None = None
    demographics: Demographics = field(default_factory=Demographics)
    eye: Eye | None = None
    eye_conflict: bool = False
    acquisition_date: str | None = field(default=None, name="taken_on")  # ISO 8601; YYYYMMDD in version 1
    is_backlog: bool = field(default=False, name="backlog")  # in the inbox before the watcher started or reconnected
    is_batch: bool = False  # part of a backlog, a ZIP or a bulk copy

    @property
    def acquired_on(self) -> date | None:
        return next(iter(parse_dates(self.acquisition_date)), None)


class Photo(msgspec.Struct, frozen=True, kw_only=True):
    """A row of `photos`, with the patient ID of its visit."""

    id: int = 0
    uid: str
    ingest_metadata: IngestMetadata = field(name="arrival")
    patient: str | None = None
    visit_id: int | None = None
    reported_eye: Eye | None = field(default=None, name="stated_eye")  # by the camera or the operator
    requested_eye: Eye | None = None  # what the page was asking for
    backdated_to: str | None = None  # the day it was taken, if that is before the day it arrived
    doubts: tuple[Doubt, ...] = ()
    is_patient_confirmed: bool = field(default=False, name="confirmed")  # with no patient, it counts for nobody
    is_eye_confirmed: bool = False
    is_date_confirmed: bool = False
    duplicate_of: int | None = None
    crash_count: int = 0
    gate_ms: float | None = None
    latency_ms: float | None = None
    overrun: bool = False
    revision: int = 0
    history: VersionVector = {}
    review: Review | None = None
    model_result: Result = Result(file="", status="pending")

    @property
    def result(self) -> Result:
        """The model's result, with this photo's file name and current laterality."""
        eye = self.reported_eye or self.model_result.anatomy_eye
        return msgspec.structs.replace(self.model_result, file=self.ingest_metadata.file, eye=eye)

    @property
    def is_withdrawn(self) -> bool:
        return self.is_patient_confirmed and self.visit_id is None

    @property
    def patient_source(self) -> PatientSource | None:
        if self.patient is None:
            return None
        return "operator" if self.is_patient_confirmed else self.ingest_metadata.patient_source

    @property
    def has_laterality_doubt(self) -> bool:
        has_grade = self.model_result.status == "graded" or self.review is not None
        return has_grade and has_laterality_doubt(
            self.model_result, self.reported_eye, self.ingest_metadata.eye_conflict
        )

    @property
    def pending_confirmation(self) -> PendingConfirmation | None:
        """The question that the page must ask about this photo, if any."""
        if self.is_withdrawn or (self.model_result.status not in ("graded", "retake") and not self.review):
            return None
        return select_pending_confirmation(
            has_patient=self.visit_id is not None,
            is_duplicate=self.duplicate_of is not None and not self.is_patient_confirmed,
            doubts=self.doubts,
            has_unconfirmed_laterality=self.has_laterality_doubt and not self.is_eye_confirmed,
        )

    @property
    def finding(self) -> Finding:
        """What this photo contributes to its visit, with any clinician's grade applied."""
        finding = make_finding(self.result, self.requested_eye, is_unresolved=self.pending_confirmation is not None)
        return apply_review(finding, self.review) if self.review else finding

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that the API serves."""
        acquired_on = self.ingest_metadata.acquired_on
        return self.result.to_dict() | {
            "id": self.id,
            "patient": self.patient,
            "patient_source": self.patient_source,
            "visit": self.visit_id,
            "source": self.ingest_metadata.source,
            "received_at": self.ingest_metadata.timestamp.local.isoformat(timespec="seconds"),
            "acquired_on": acquired_on and acquired_on.isoformat(),
            "question": self.pending_confirmation,
            "duplicate_of": self.duplicate_of,
            "review": msgspec.to_builtins(self.review),
            "gate_latency_ms": self.gate_ms,
            "latency_ms": self.latency_ms,
            "overrun": self.overrun,
        }


class Visit(msgspec.Struct, frozen=True, kw_only=True):
    """A row of `visits`. `day` is the day of its photos."""

    id: int = 0
    uid: str
    patient: str
    opened_at: Timestamp
    day: str
    is_backdated: bool = False  # `day` is the camera's date, before `opened_at`
    is_closed: bool = False  # the operator has stopped retaking uncertain photos
    state: VisitState
    due_on: str | None = None
    photo_count: int = 0
    revision: int = 0
    history: VersionVector = {}

    @property
    def has_valid_day(self) -> bool:
        return self.is_backdated or self.opened_at.clock_valid

    @property
    def days_until_due(self) -> int | None:
        return (date.fromisoformat(self.due_on) - date.fromisoformat(self.day)).days if self.due_on else None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that the API serves."""
        fields = {name: getattr(self, name) for name in ("id", "patient", "day", "due_on")}
        return fields | {"photos": self.photo_count} | msgspec.to_builtins(self.state)


class Change(msgspec.Struct, frozen=True):
    """Who makes a change, and when; `actor` is `SYSTEM_ACTOR` for an automatic one."""

    timestamp: Timestamp
    actor: str


SYSTEM_ACTOR = "Eyepost"
