"""Photos, scans, corrections, restarts and clock changes in any order, checked against what really happened."""

import shutil
import tempfile
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from eyepost.devices.slip import render_slip
from eyepost.exports.results import export_results
from eyepost.i18n.messages import OUTCOMES
from eyepost.result import EYES
from eyepost.rules.review import Review
from eyepost.rules.visit import REFERRAL_OUTCOMES
from support.cli import read_csv
from support.station import UNCERTAIN, Station, make_content
from support.stores import assert_totals_match_rows

patients, eyes, indices = st.sampled_from(["A", "a", "B"]), st.sampled_from(EYES), st.integers(0, 9)
conditions = st.sampled_from(["healthy", "healthy", "healthy", "diseased", "uncertain", "poor", "infrared"])
RESULT_FIELDS = {
    "healthy": {"grade": 0},
    "diseased": {"grade": 3},
    "uncertain": {"grade": 2, **UNCERTAIN},
    "poor": {"grade": None},
    "infrared": {"grade": None, "status": "not_fundus", "reasons": ("not_colour",)},
}


@dataclass
class Shot:
    """The truth about one stored photo, and what people have said about it."""

    content: bytes
    anatomy: str
    condition: str
    taken_at: float
    stated_patient: str | None  # by its name, a scan or an answer; upper case
    confirmed_eye: str | None = None
    is_reviewed: bool = False


class ScreeningMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.station, self.shots = Station(self.directory / "data"), {}
        self.chosen_patient = None  # by the last scan or answer

    def teardown(self):
        try:
            assert_totals_match_rows(self.station.repository.db)
            self.check_exports_agree()
            assert_totals_match_rows(self.station.repository.db)
        finally:
            self.station.close()
            shutil.rmtree(self.directory)

    @property
    def true_time(self):
        return self.station.system_clock.true_time

    def list_photos(self):
        return self.station.repository.list_newest_photos(999)

    def pick_photo(self, index, predicate=lambda photo: True):
        photos = list(filter(predicate, self.list_photos()))
        return photos[index % len(photos)] if photos else None

    def ingest_photo(self, name, shot, is_graded, **request_fields):
        photo = self.station.ingest_photo(name, shot.content, **request_fields)
        is_new = photo.id not in self.shots
        if not is_new and shot.stated_patient == (photo.patient or "").upper():
            self.shots[photo.id].stated_patient = shot.stated_patient
        self.shots.setdefault(photo.id, shot)
        if is_graded:
            self.grade_pending()
        return photo, is_new

    @initialize(patient=patients)
    def screen_first_patient(self, patient):
        self.add_healthy_pair(patient)

    @rule(patient=patients | st.none())
    def scan_patient(self, patient):
        self.station.scan(patient)
        self.chosen_patient = patient and patient.upper()

    @rule(patient=patients)
    def add_healthy_pair(self, patient):
        self.scan_patient(patient)
        for eye in EYES:
            self.add_unnamed_photo(eye, "healthy", is_graded=True)

    @rule(eye=eyes, condition=conditions, is_graded=st.booleans())
    def add_unnamed_photo(self, eye, condition, is_graded):
        _, named_patient = self.station.get_now()
        shot = Shot(make_content(), eye, condition, self.true_time, self.chosen_patient)
        photo, _ = self.ingest_photo(f"IMG_{len(self.shots)}.jpg", shot, is_graded)
        assert photo.patient == named_patient  # rule 3

    @rule(eye=eyes, name=st.sampled_from(["HOSP12.jpg", "smith_r_0042_OD.jpg", "IMG_1.jpg"]))
    def add_unusable_or_batch_photo(self, eye, name):
        shot = Shot(make_content(), eye, "healthy", self.true_time, None)
        assert self.ingest_photo(name, shot, True, is_batch=name.startswith("IMG"))[0].patient is None  # rule 2

    @rule(
        patient=patients,
        stated_eye=eyes,
        eye=eyes,
        condition=conditions,
        age_days=st.sampled_from([0, 0, 3, 400]),
        is_backlog=st.booleans(),
        is_graded=st.booleans(),
    )
    def add_named_photo(self, patient, stated_eye, eye, condition, age_days, is_backlog, is_graded):
        shot = Shot(make_content(), eye, condition, self.true_time - age_days * 86400, patient.upper())
        name = f"{patient}_{date.fromtimestamp(shot.taken_at):%Y%m%d}_{stated_eye}.jpg"
        self.ingest_photo(name, shot, is_graded, is_backlog=is_backlog)
        headline, named_patient = self.station.get_now()
        if not is_backlog or headline == "No referral":  # rule 3
            assert named_patient.upper() == patient.upper() or self.chosen_patient == named_patient.upper()

    @rule(eye=eyes, next_patient=patients)
    def finish_file_after_next_scan(self, eye, next_patient):
        first_sighting, (_, named_patient) = self.station.service.record_first_sighting(), self.station.get_now()
        shot = Shot(make_content(), eye, "healthy", self.true_time, None)
        self.scan_patient(next_patient)
        photo, _ = self.ingest_photo(f"IMG_{len(self.shots)}.jpg", shot, True, first_sighting=first_sighting)
        assert (photo.patient or "").upper() == (named_patient or "").upper()  # rule 2

    @rule(index=indices, patient=patients, owner=patients | st.none())
    def resend_under_name(self, index, patient, owner):
        original = self.shots[self.pick_photo(index).id]
        shot = Shot(original.content, original.anatomy, original.condition, original.taken_at, patient.upper())
        self.ingest_photo(f"{patient}_{date.fromtimestamp(shot.taken_at):%Y%m%d}_{shot.anatomy}.jpg", shot, True)
        if owner:
            self.move_photo(0, owner, shot.anatomy, is_answer=True)

    @rule()
    def grade_pending(self):
        while photo := self.station.repository.get_next_pending_photo():
            shot = self.shots[photo.id]
            self.station.grade(photo, shot.anatomy, **RESULT_FIELDS[shot.condition])

    @rule(index=indices, patient=patients | st.none(), eye=eyes, is_answer=st.booleans())
    def move_photo(self, index, patient, eye, is_answer):
        if photo := self.pick_photo(index, lambda photo: photo.pending_confirmation or not is_answer):
            shot = self.shots[photo.id]
            has_seen_doubt = photo.result.status == "graded" and photo.reported_eye not in (None, shot.anatomy)
            shot.stated_patient, shot.confirmed_eye = patient and patient.upper(), eye if has_seen_doubt else None
            self.station.service.move_photo(photo.id, patient, eye)
            self.follow_answer()

    @rule(index=indices, is_same=st.booleans())
    def answer_same_patient(self, index, is_same):
        if answered := self.pick_photo(index, lambda photo: photo.pending_confirmation == "same_patient"):
            for photo in self.station.repository.list_photos_by_visit(answered.visit_id):
                if photo.pending_confirmation == "same_patient" and photo.id <= answered.id:
                    self.shots[photo.id].stated_patient = answered.patient.upper() if is_same else None
            self.station.service.answer_same_patient(answered.id, is_same)
            self.follow_answer()

    def follow_answer(self):
        """An answer may make its patient the active one."""
        _, named_patient = self.station.get_now()
        self.chosen_patient = named_patient and named_patient.upper()

    @precondition(lambda self: self.station.appliance.clock.get_timestamp().clock_confirmed)
    @rule(index=indices)
    def answer_date_truthfully(self, index):
        photo = self.pick_photo(index, lambda photo: photo.pending_confirmation == "date")
        if photo and photo.ingest_metadata.timestamp.clock_confirmed:
            self.station.service.set_acquisition_day(photo.id, date.fromtimestamp(self.shots[photo.id].taken_at))

    @rule(index=indices, grade=st.sampled_from([0, 4, None]))
    def review_photo(self, index, grade):
        if photo := self.pick_photo(index, lambda photo: photo.result.status == "graded"):
            for shot in self.shots.values():
                shot.is_reviewed |= grade == 0 and shot.content == self.shots[photo.id].content
            self.station.service.review_photo(photo.id, Review("Dr 1", grade, 0, True))

    @rule(hours=st.sampled_from([0.1, 0.5, 24, 24 * 30]))
    def advance_time(self, hours):
        self.station.advance_clock(hours)

    @rule()
    def restart_daemon(self):
        self.station.restart_daemon()

    @rule(hours_off=st.sampled_from([0, 48]), clock_state=st.sampled_from(["right", "stale", "1970"]))
    def reboot_device(self, hours_off, clock_state):
        readings = {"right": None, "stale": self.station.system_clock.get_unix_time(), "1970": 86400.0}
        self.station.reboot_device(hours_off, readings[clock_state])

    @rule(mistake_days=st.sampled_from([0, 0, 40]))
    def set_clock(self, mistake_days):
        for days in dict.fromkeys((mistake_days, 0)):
            self.station.service.set_clock(self.true_time + days * 86400)

    @invariant()
    def check_cleared_visits_rest_on_certain_photos(self):
        """Rule 1."""
        for photo in self.list_photos():
            if photo.visit_id and photo.result.status == "graded" and not photo.pending_confirmation:
                shot = self.shots[photo.id]
                assert shot.stated_patient == photo.patient.upper()
                assert photo.result.eye in (shot.anatomy, shot.confirmed_eye)
        for visit in self.station.repository.list_newest_visits(999):
            if visit.state.outcome != "no_referral":
                continue
            photos = [p for p in self.station.repository.list_photos_by_visit(visit.id) if p.finding.grade is not None]
            assert {photo.result.eye for photo in photos} == set(EYES)
            assert not any(photo.pending_confirmation for photo in photos)
            taken_at = [self.shots[photo.id].taken_at for photo in photos]
            assert max(taken_at) - min(taken_at) < 86400
            if all(photo.ingest_metadata.timestamp.clock_confirmed for photo in photos):
                assert date.fromisoformat(visit.day) <= date.fromtimestamp(min(taken_at)) + timedelta(1)

    @invariant()
    def check_one_picture_counts_once(self):
        """Rule 4."""
        counting = [
            p for p in self.list_photos() if p.visit_id and p.result.status == "graded" and not p.pending_confirmation
        ]
        assert len({self.shots[photo.id].content for photo in counting}) == len(counting)

    @invariant()
    def check_disease_refers_until_a_clinician_decides(self):
        """Rule 5."""
        for photo in self.list_photos():
            shot = self.shots[photo.id]
            if shot.condition == "diseased" and photo.result.status == "graded" and not shot.is_reviewed:
                if photo.visit_id:
                    assert self.station.get_visit(photo).state.outcome in REFERRAL_OUTCOMES
                else:
                    assert photo.pending_confirmation == "patient" or photo.is_withdrawn

    def check_exports_agree(self):
        """Rule 6."""
        directory = export_results(self.station.data_directory, self.directory, None).directory
        rows = {row["visit"]: row for row in read_csv(directory / "visits.csv")}
        visits = self.station.repository.list_newest_visits(999)
        assert rows.keys() == {visit.uid for visit in visits}
        for visit in visits:
            row, outcome = rows[visit.uid], OUTCOMES[visit.state.outcome]
            assert (row["outcome"], row["date"], row["due_on"]) == (visit.state.outcome, visit.day, visit.due_on or "")
            assert outcome in render_slip(visit, self.station.appliance.config).decode("cp850").replace("\n", " ")
            letter = self.station.get_text(f"visits/{visit.id}/letter")
            assert "Answer the question" in letter or (outcome in letter and row["due_on"] in letter)


TestScreeningMachine = ScreeningMachine.TestCase
TestScreeningMachine.settings = settings(settings.default, max_examples=30, stateful_step_count=30)
