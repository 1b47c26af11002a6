"""A damaged database, and one that is too new."""

import pytest

from eyepost import config
from eyepost.store import database
from eyepost.store.recovery import open_repository
from support.cli import run_cli
from support.images import make_dicom, make_jpeg
from support.stores import add_visit, assert_store_integrity, create_store, make_service, make_timestamp


@pytest.mark.parametrize("damage", ["header", "middle", "emptied", "deleted"])
def test_open_repository_damaged_database_is_preserved_and_rebuilt(tmp_path, damage):
    repository = create_store(tmp_path)
    for index in range(30):
        add_visit(repository, f"{index:03}", 0, 3 * (index % 2), make_timestamp(index * 24))
    make_service(repository).move_photo(1, "moved", "right", "nurse")
    before = {photo.uid: photo.patient for photo in repository.list_newest_photos(99)}
    repository.db.close()
    path = tmp_path / "eyepost.sqlite"
    original = path.read_bytes()
    corrupted = {
        "header": bytes(4096) + original[4096:],
        "middle": original[:-30000] + bytes(8192) + original[-21808:],
    }.get(damage, b"")
    path.unlink() if damage == "deleted" else path.write_bytes(corrupted)
    rebuilt = open_repository(tmp_path, config.VisitConfig())
    assert {photo.uid: photo.patient for photo in rebuilt.list_newest_photos(99)} == before
    assert damage == "deleted" or (tmp_path / "damaged-1" / "eyepost.sqlite").read_bytes() == corrupted
    for visit in rebuilt.list_newest_visits(99):
        assert visit.state.outcome != "no_referral" or {
            photo.result.status for photo in rebuilt.list_photos_by_visit(visit.id)
        } == {"graded"}
    assert_store_integrity(tmp_path)


def test_daemon_damaged_database_keeps_outcomes_and_alerts(appliance):
    appliance.start("--dicom-port=0").write_and_wait("1_L.jpg", make_jpeg())
    appliance.send_dicom(make_dicom("2", kind="sick"))
    appliance.wait_for_results(2)
    outcomes = appliance.get_outcomes()
    appliance.stop()
    for path in appliance.data_directory.glob("eyepost.sqlite*"):
        path.write_bytes(b"garbage" * 999)
    appliance.start().wait_for_results(2)
    assert (appliance.get_outcomes(), appliance.get_status()["alerts"]) == (outcomes, ["rebuilt"])


def test_database_failed_migration_rolls_back_and_newer_schema_is_refused(tmp_path, monkeypatch):
    add_visit(create_store(tmp_path), "1", 0, 0)
    released = database.MIGRATIONS
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", (*released, "ALTER TABLE visits ADD note; nonsense"))
        with pytest.raises(database.StoreError):
            database.Database(tmp_path)
        patch.setattr(database, "MIGRATIONS", (*released, "ALTER TABLE visits ADD note"))
        assert database.Database(tmp_path).fetch_scalar("SELECT count(*) FROM visits WHERE note IS NULL") == 1
    assert "newer Eyepost" in run_cli("serve", "--data", tmp_path, "--port=0", exit_code=1).stderr
