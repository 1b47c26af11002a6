"""Immutable values that templates render. None of them can reach the store, the clock or a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eyepost.daemon.alerts import Alert
from eyepost.result import Eye
from eyepost.store.records import Photo, Visit
from eyepost.web.next_action import NextAction


@dataclass(frozen=True)
class JobCard:
    """A job that is running or has succeeded."""

    is_running: bool
    uses_usb_drive: bool
    detail: str  # localized


@dataclass(frozen=True)
class JobFailure:
    kind: str
    title: str  # localized
    message: str  # localized


@dataclass(frozen=True)
class Layout:
    """What base.html shows on every page."""

    language: str
    state_version: str
    alerts: Sequence[Alert]
    job_failures: Sequence[JobFailure]
    is_logged_in: bool


@dataclass(frozen=True)
class PhotoForm:
    """A form that confirms or corrects the patient, eye or date of `photo`."""

    photo: Photo
    question: str  # localized; empty if no confirmation is pending
    duplicate_of: Photo | None
    accepted_demographics: str | None  # of the patient's undisputed photos, for the `identity` question
    has_arrived_today: bool


@dataclass(frozen=True)
class VisitViewModel:
    """A visit, or a photo with no visit, for the Now page, the visit page and the letter."""

    visit: Visit | None
    photos: Sequence[Photo]
    latest_photo: Photo | None
    requested_eye: Eye | None
    next_action: NextAction
    next_step: str  # localized
    deciding_photos: Mapping[Eye, Photo | None]
    question_forms: Sequence[PhotoForm]
    earlier_visits: Sequence[Visit]
    is_unresolved: bool
    awaits_second_photo: bool
    has_printer: bool
