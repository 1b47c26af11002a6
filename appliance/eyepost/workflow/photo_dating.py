"""Apply the date rules to stored photos, and correct their timestamps when the clock is set."""

from datetime import date, timedelta

from msgspec.structs import replace

from eyepost.rules.assignment import MIDNIGHT_GRACE_SECONDS, Doubt, assign_day
from eyepost.store import audit
from eyepost.store.photo_repository import PhotoRepository
from eyepost.store.records import Change, Photo, Timestamp

_OFFSETS_KEY = "camera_day_offsets"
_MAX_OFFSET_COUNT = 2  # a camera that is also wrong by hours alternates between two


class PhotoDating:
    """A part of `ScreeningService`, which holds the lock around each call."""

    def __init__(self, repository: PhotoRepository) -> None:
        self._repository, self._db = repository, repository.db

    def date_photo(self, photo: Photo) -> Photo:
        """Return `photo`, not yet saved, with `backdated_to` and the date doubt set from its camera's date."""
        metadata = photo.ingest_metadata
        if photo.is_date_confirmed or metadata.acquired_on is None:
            return photo
        received_at = metadata.timestamp.local
        current_days = {(received_at - timedelta(seconds=lag)).toordinal() for lag in (0, MIDNIGHT_GRACE_SECONDS)}
        assignment = assign_day(metadata.acquired_on.toordinal(), current_days, self._get_offsets(), metadata.is_batch)
        doubts: list[Doubt] = [doubt for doubt in photo.doubts if doubt != "date"]
        if assignment.needs_confirmation:
            doubts.append("date")
        # An unnamed photo stays in the active visit until the operator answers: if it is old, it is not theirs.
        day = None if metadata.patient_source == "active_visit" else assignment.backdated_to
        return replace(photo, doubts=tuple(doubts), backdated_to=date.fromordinal(day).isoformat() if day else None)

    def record_camera_offset(self, photo: Photo) -> None:
        """Learn from a live `photo`, known to be from the day it arrived, by how much its camera's clock is wrong."""
        metadata = photo.ingest_metadata
        if metadata.acquired_on is None or metadata.is_backlog or not metadata.timestamp.clock_valid:
            return
        offset, known = (metadata.timestamp.local.date() - metadata.acquired_on).days, self._get_offsets()
        offsets = list(dict.fromkeys([offset, *known]))[:_MAX_OFFSET_COUNT] if offset else []
        if offsets != known:
            self._db.set_metadata(_OFFSETS_KEY, " ".join(map(str, offsets)))

    def redate_boot(self, change: Change) -> None:
        """Correct what was recorded since this boot under a wrong or unconfirmed clock, then regroup its photos."""
        repository, visits, now = self._repository, self._repository.visit_repository, change.timestamp

        def correct_timestamp(timestamp: Timestamp) -> Timestamp:
            unix_time = now.unix_time - now.boot_time_seconds + timestamp.boot_time_seconds
            return replace(timestamp, unix_time=unix_time, clock_valid=True, clock_confirmed=True)

        audit.redate_entries(self._db, now)
        for visit in repository.list_misdated_visits(now):
            opened_at = correct_timestamp(visit.opened_at)
            redated = replace(visit, opened_at=opened_at, day=visit.day if visit.is_backdated else opened_at.day)
            if redated.day != visit.day:
                audit.append_entry(self._db, change, "date", {"day": visit.day}, {"day": redated.day}, None, visit.id)
            visits.save_visit(visits.apply_state(redated, redated.state), change)
        for photo in repository.list_misdated_photos(now):
            metadata = replace(photo.ingest_metadata, timestamp=correct_timestamp(photo.ingest_metadata.timestamp))
            dated = self.date_photo(replace(photo, ingest_metadata=metadata))
            repository.save_photo(visits.attach_photo(dated, photo.patient), change)

    def _get_offsets(self) -> list[int]:
        return list(map(int, (self._db.get_metadata(_OFFSETS_KEY) or "").split()))
