"""An in-process appliance: the real store, service, intake and pages, with a fake system clock and no model."""

import html
import io
import itertools
import re
from datetime import datetime
from unittest import mock

from eyepost.config import load_config
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.intake.ingestor import IngestRequest
from eyepost.service import build_appliance
from eyepost.store import clock
from eyepost.web.app import make_app
from support.stores import make_result

START_TIME = datetime(2027, 3, 15, 9).timestamp()
UNCERTAIN = {"uncertain": True, "referral_margin": 1.0, "referral_reasons": ("retinopathy",)}
_serial_numbers = itertools.count()


class FakeSystemClock:
    """`true_time` is the real time; the system clock reads `error_seconds` more."""

    def __init__(self):
        self.true_time, self.booted_at = START_TIME, START_TIME - 60
        self.error_seconds, self.is_synchronized, self.boot_count = 0.0, True, 0

    def get_unix_time(self):
        return self.true_time + self.error_seconds

    def get_boot_time_seconds(self):
        return self.true_time - self.booted_at

    def get_boot_id(self):
        return f"boot-{self.boot_count}"

    def has_time_source(self):
        return self.is_synchronized


def make_content():
    """Return bytes that are distinct on each call and are detected as JPEG."""
    return b"\xff\xd8\xff\xe0 photo %d" % next(_serial_numbers)


class Station:
    def __init__(self, data_directory, **settings):
        self.data_directory, self._config = data_directory, load_config(None, **settings)
        self.system_clock, self.slips, self.appliance = FakeSystemClock(), [], None
        self.restart_daemon()

    def restart_daemon(self):
        self.close()
        with mock.patch.object(clock, "SystemClock", lambda: self.system_clock):
            self.appliance = build_appliance(
                self.data_directory, self._config, WorkerSupervisor(self.data_directory, self._config.model)
            )
        self.service, self.repository = self.appliance.service, self.appliance.repository
        self.service.on_visit_finished = self.slips.append
        self._client = None

    def reboot_device(self, hours_off=0.0, clock_reads=None):
        """With `clock_reads`, the system clock starts at that Unix time and has no time source."""
        system = self.system_clock
        self.advance_clock(hours_off)
        system.boot_count, system.booted_at = system.boot_count + 1, system.true_time - 1
        system.is_synchronized = clock_reads is None
        system.error_seconds = 0.0 if clock_reads is None else clock_reads - system.true_time
        self.restart_daemon()

    def close(self):
        if self.appliance:
            self.repository.db.close()

    def advance_clock(self, hours):
        self.system_clock.true_time += hours * 3600

    def scan(self, patient_id):
        self.advance_clock(1 / 3600)
        self.service.set_active_patient(patient_id)

    def ingest_photo(self, name, content=None, first_sighting=None, **request_fields):
        """Return the photo, still pending."""
        self.advance_clock(1 / 3600)
        request = IngestRequest(
            name, "folder", first_sighting or self.service.record_first_sighting(), **request_fields
        )
        ingestor = self.appliance.ingestor
        return ingestor.ingest_file(ingestor.parse_file(request, content or make_content()))[0]

    def grade(self, photo, eye, grade, **result_fields):
        return self.service.save_result(photo.id, make_result(eye, grade, **result_fields))

    def add_photo(self, name, eye, grade=0, content=None, **result_fields):
        return self.grade(self.ingest_photo(name, content), eye, grade, **result_fields)

    def add_visit(self, patient_id, right=0, left=0):
        return [
            self.add_photo(f"{patient_id}_{eye}.jpg", eye, grade) for eye, grade in (("right", right), ("left", left))
        ]

    def get_outcomes(self):
        """Return (patient, outcome) for each visit with photos, oldest first."""
        return [(visit.patient, visit.state.outcome) for visit in reversed(self.repository.list_newest_visits(999))]

    def get_visit(self, photo):
        return self.repository.get_visit(self.repository.get_photo(photo.id).visit_id)

    @property
    def client(self):
        self._client = self._client or make_app(self.appliance).test_client()
        return self._client

    def get_html(self, path=""):
        response = self.client.get(f"/{path}")
        assert response.status_code == 200, response.text
        return response.text

    def get_text(self, path=""):
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", self.get_html(path))).split())

    def post(self, path, **form):
        token = re.search(r'name="token" value="([^"]+)"', self.get_html())[1]
        return self.client.post(f"/{path}", data={"token": token, **form})

    def upload(self, files):
        return self.post("upload", photos=[(io.BytesIO(content), name) for name, content in files.items()])

    def get_now(self):
        """Return the Now page's headline, and the patient that it names."""
        page = self.get_html()
        patient = re.search(r'<p class="patient">.*?>(.*?)</a>', page)
        headline = re.search(r'class="card action.*?<h1>(.*?)</h1>', page, re.DOTALL)[1]
        return html.unescape(headline), patient and html.unescape(patient[1])
