"""Transactional writes to photos. Each also recomputes the visits that it affects."""

from eyepost import config
from eyepost.store import journal
from eyepost.store.database import Database
from eyepost.store.queries import Queries
from eyepost.store.records import Change, Photo
from eyepost.store.row_mapping import encode_photo
from eyepost.store.visit_repository import VisitRepository


class PhotoRepository(Queries):
    """Only `ScreeningService` and recovery write through it."""

    def __init__(self, db: Database, settings: config.VisitConfig) -> None:
        super().__init__(db)
        self.visit_repository = VisitRepository(self, settings)

    def save_photo(self, photo: Photo, change: Change) -> Photo:
        """Insert `photo` if its `id` is 0, else update it. Returns the stored record."""
        with self.db.transaction():
            columns = encode_photo(photo)
            previous_visit_id = self.db.fetch_scalar("SELECT visit_id FROM photos WHERE id = ?", photo.id)
            photo_id = photo.id or self.db.insert_row("photos", **columns, revision=0)
            self.db.update_row("photos", photo_id, **columns)
            for visit_id in dict.fromkeys((previous_visit_id, photo.visit_id)):
                self.visit_repository.recompute_outcome(visit_id, change)
            stored = self.get_photo(photo_id)
            assert stored
            journal.append_photo(self.db.data_directory, stored)
            return stored
