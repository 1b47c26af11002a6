"""The part of the upgrade from schema 1 that needs the rules and the site's settings."""

from msgspec.structs import replace

from eyepost.rules.visit import OUTCOMES
from eyepost.store import journal
from eyepost.store.photo_repository import PhotoRepository
from eyepost.store.records import Change
from eyepost.store.row_mapping import decode_visit, encode_json, encode_visit

PENDING_KEY = "upgrade_pending"


def upgrade_records(repository: PhotoRepository, change: Change) -> None:
    """Recompute stored findings and visits, and copy them to the journal.

    No outcome becomes milder and no due date later. A visit is exported again only if either changed.
    """
    db, visits = repository.db, repository.visit_repository
    if db.get_metadata(PENDING_KEY) != "1":
        return
    with db.transaction():
        for (photo_id,) in db.fetch_all("SELECT id FROM photos"):
            photo = repository.get_photo(photo_id)
            assert photo
            db.execute("UPDATE photos SET finding = ? WHERE id = ?", encode_json(photo.finding), photo_id)
            journal.append_photo(db.data_directory, photo)
        for stored in map(decode_visit, db.fetch_all("SELECT * FROM visits")):
            visit = visits.apply_findings(stored)
            if OUTCOMES.index(visit.state.outcome) < OUTCOMES.index(stored.state.outcome):
                visit = stored
            elif stored.due_on and visit.due_on:
                visit = replace(visit, due_on=min(visit.due_on, stored.due_on))
            if (visit.state.outcome, visit.due_on) != (stored.state.outcome, stored.due_on):
                visits.save_visit(visit, change)
            else:
                db.update_columns("visits", visit.id, **encode_visit(visit))
                journal.append_visit(db.data_directory, visit, db.get_metadata("device") or "")
        db.set_metadata(PENDING_KEY, "")
