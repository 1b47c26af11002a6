"""Apply the patient and duplicate rules: store a new photo, or move a stored one."""

import uuid
from collections.abc import Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from eyepost.result import Eye, Result
from eyepost.rules.assignment import Doubt, PatientAssignment, has_demographic_conflict, is_same_patient
from eyepost.rules.deduplication import StoredCopy, classify_duplicate
from eyepost.store import audit
from eyepost.store.photo_repository import PhotoRepository
from eyepost.store.records import SYSTEM_ACTOR, Change, IngestMetadata, Photo
from eyepost.workflow.photo_dating import PhotoDating


class PhotoAssignment:
    """A part of `ScreeningService`, which holds the lock and a transaction around each call."""

    def __init__(self, repository: PhotoRepository, dating: PhotoDating) -> None:
        self._repository, self._visits, self._dating = repository, repository.visit_repository, dating

    def insert_photo(
        self,
        metadata: IngestMetadata,
        assignment: PatientAssignment,
        twins: Sequence[Photo],
        replaced_photo_id: int | None,
        result: Result | None,
    ) -> tuple[Photo, bool]:
        """Return the stored photo, and whether it is new.

        `twins` are stored photos of the same shot in another encoding. `replaced_photo_id` is an earlier state of the
        same file, whose row is reused if it was unreadable. A `result` finishes the photo without grading.
        """
        change = Change(metadata.timestamp, SYSTEM_ACTOR)
        metadata = replace(metadata, patient=assignment.patient_id, patient_source=assignment.source)
        twins = [self._repository.get_photo(twin.id) or twin for twin in twins]  # they were read outside the lock
        copies = {photo.id: photo for photo in (*twins, *self._repository.list_photos_by_hash(metadata.content_hash))}
        summaries = [_summarize_copy(photo, photo in twins) for photo in copies.values()]
        decision = classify_duplicate(PurePosixPath(metadata.file).name, assignment, metadata.eye, summaries)
        if decision and decision.action == "resend":
            return copies[decision.photo_id], False
        if decision and decision.action == "claim" and result is None:
            unclaimed = copies.pop(decision.photo_id)
            return self._claim_photo(unclaimed, metadata, list(copies.values()), change), False
        photo = Photo(
            uid=str(uuid.uuid4()),
            ingest_metadata=metadata,
            reported_eye=metadata.eye,
            doubts=("same_patient",) if assignment.needs_confirmation else (),
            duplicate_of=decision.photo_id if decision else None,
        )
        replaced = self._repository.get_photo(replaced_photo_id)
        is_unreadable = replaced and replaced.result.status == "unreadable" and not replaced.crash_count
        if replaced and is_unreadable and not replaced.is_patient_confirmed:
            photo = replace(photo, id=replaced.id, uid=replaced.uid)
        photo = self._dating.date_photo(replace(photo, model_result=result or photo.model_result))
        return self._repository.save_photo(self._attach_photo(photo, assignment.patient_id), change), True

    def move_photo(self, photo: Photo, patient_id: str | None, eye: Eye | None, change: Change) -> Photo:
        """Record a person's statement of whose `photo` is. Any other copy of the picture stops counting.

        The laterality counts as confirmed only if the page was already showing a doubt about it.
        """
        is_identity_unseen = photo.pending_confirmation is None and is_same_patient(patient_id, photo.patient)
        moved = replace(
            photo,
            reported_eye=eye or photo.reported_eye,
            is_patient_confirmed=True,
            is_eye_confirmed=photo.has_laterality_doubt if eye else photo.is_eye_confirmed,
            doubts=tuple(
                doubt for doubt in photo.doubts if doubt == "date" or (doubt == "identity" and is_identity_unseen)
            ),
        )
        if patient_id is None:
            return self.save_move(photo, self._visits.attach_photo(moved, None), change)
        copies = [copy for copy in self._repository.list_copies(photo) if not copy.is_withdrawn]
        for copy in copies:
            moved = self._inherit_from_copy(moved, copy)
        if copies or not is_same_patient(patient_id, photo.patient):
            moved = self._attach_photo(moved, patient_id)
        if moved.visit_id != photo.visit_id and (visit := self._repository.get_visit(moved.visit_id)):
            moved = replace(moved, requested_eye=visit.state.get_requested_eye())
        moved = self.save_move(photo, moved, change)
        for copy in copies:
            self.save_move(copy, replace(copy, patient=None, visit_id=None, is_patient_confirmed=True), change)
        return moved

    def save_move(self, before: Photo, after: Photo, change: Change) -> Photo:
        """Save `after`, with an audit entry for its patient and eye."""
        values = ({"patient": photo.patient, "eye": photo.result.eye} for photo in (before, after))
        audit.append_entry(self._repository.db, change, "move", next(values), next(values), before.id)
        return self._repository.save_photo(after, change)

    def _claim_photo(self, photo: Photo, metadata: IngestMetadata, others: Sequence[Photo], change: Change) -> Photo:
        """Give `photo`, which came first under a name with no ID, the patient that `metadata` states."""
        stored = photo.ingest_metadata
        claimed = replace(
            photo,
            ingest_metadata=replace(
                metadata,
                timestamp=stored.timestamp,
                blob_path=stored.blob_path,
                content_hash=stored.content_hash,
                acquisition_date=metadata.acquisition_date or stored.acquisition_date,
            ),
            reported_eye=metadata.eye or photo.reported_eye,
            doubts=(),
            duplicate_of=next((other.id for other in others if other.patient), None),
        )
        return self.save_move(photo, self._attach_photo(self._dating.date_photo(claimed), metadata.patient), change)

    def _attach_photo(self, photo: Photo, patient_id: str | None) -> Photo:
        """Put `photo` in a visit of `patient_id`, with a doubt if its tags describe another person."""
        demographics = photo.ingest_metadata.demographics
        if patient_id and has_demographic_conflict(demographics, self._repository.list_demographics(patient_id)):
            identity_doubt: Doubt = "identity"
            photo = replace(photo, doubts=(*photo.doubts, identity_doubt))
        return self._visits.attach_photo(photo, patient_id)

    def _inherit_from_copy(self, photo: Photo, copy: Photo) -> Photo:
        """Keep the clinician's grade of `copy`, and its day if that is earlier: a resent picture is no newer."""
        own, other = photo.ingest_metadata.timestamp, copy.ingest_metadata.timestamp
        photo = replace(photo, review=photo.review or copy.review)
        copy_day = copy.backdated_to or (other.day if other.clock_valid else None)
        if copy_day and copy_day < (photo.backdated_to or own.day):
            return replace(photo, backdated_to=copy_day, is_date_confirmed="date" not in photo.doubts)
        return photo


def _summarize_copy(photo: Photo, is_twin: bool) -> StoredCopy:
    metadata = photo.ingest_metadata
    return StoredCopy(
        photo.id,
        PurePosixPath(metadata.file).name,
        patient_ids=(metadata.patient, photo.patient),
        eyes=(metadata.eye, photo.reported_eye),
        is_unclaimed=not photo.is_patient_confirmed and (photo.patient is None or "same_patient" in photo.doubts),
        is_twin=is_twin,
    )
