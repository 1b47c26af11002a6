"""Drive a real `eyepost serve` as a camera, a browser and a script would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import requests
from pynetdicom import AE

from support.polling import wait_until


class Appliance:
    def __init__(self, root):
        self.root, self.data_directory, self.inbox = root, root / "data", root / "inbox"
        self.process, self.settings, self.env = None, "", {}
        self.inbox.mkdir(parents=True)
        self.http = requests.Session()
        self.http.trust_env = False

    def launch(self, *arguments):
        (self.root / "site.toml").write_text(self.settings)
        command = [
            sys.executable,
            "-m",
            "eyepost",
            "serve",
            "--data",
            self.data_directory,
            "--inbox",
            self.inbox,
            "--port",
            "0",
        ]
        with (self.root / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, "--config", self.root / "site.toml", *arguments],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | self.env,
                start_new_session=True,
            )

    def start(self, *arguments):
        self.launch(*arguments)
        line = self.process.stdout.readline()
        assert line.startswith("Eyepost is at"), self.read_log()
        self.url = line.split()[-1]
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                assert self.process.wait(15) == 0, self.read_log()
            finally:
                self.process.kill()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def read_log(self):
        return (self.root / "log").read_text() if (self.root / "log").exists() else ""

    def get(self, path="", **options):
        return self.http.get(self.url + path, timeout=30, **options)

    def post(self, path, files=None, **form):
        token = re.search(r'name="token" value="([^"]+)"', self.get("device").text)[1]
        return self.http.post(self.url + path, data={"token": token, **form}, files=files, timeout=60)

    def get_status(self):
        return self.get("api/status").json()

    def list_photos(self):
        return self.get("api/photos?limit=100000").json()

    def get_outcomes(self):
        return {visit["patient"]: visit["outcome"] for visit in reversed(self.get("api/visits").json())}

    def get_next_action(self):
        return re.search(r'class="card action.*?<h1>(.*?)</h1>', self.get().text, re.DOTALL)[1]

    def wait_for_results(self, photo_count):
        """Return all photos, newest first, once there are `photo_count` and none is pending."""

        def list_finished_photos():
            photos = self.list_photos()
            return len(photos) >= photo_count and all(photo["status"] != "pending" for photo in photos) and photos

        photos = wait_until(list_finished_photos, 30 + photo_count)
        assert len(photos) == photo_count, [photo["file"] for photo in photos]
        return photos

    def write_to_inbox(self, name, content):
        (self.inbox / name).parent.mkdir(parents=True, exist_ok=True)
        (self.inbox / name).write_bytes(content)

    def write_and_wait(self, name, content):
        """Write a photo into the inbox, and return its result."""
        photo_count = len(self.list_photos())
        self.write_to_inbox(name, content)
        return self.wait_for_results(photo_count + 1)[0]

    def upload_photo(self, name, content):
        return self.post("upload", files={"photos": (name, content)})

    def send_dicom(self, dataset):
        """Send `dataset` with C-STORE and return the status code. Raises ConnectionError if there is no response."""
        sender = AE("CAMERA")
        sender.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
        association = sender.associate("127.0.0.1", self.get_status()["dicom_port"], ae_title="EYEPOST")
        if not association.is_established:
            raise ConnectionError("the association was not established")
        status = association.send_c_store(dataset)
        association.release()
        if "Status" not in status:
            raise ConnectionError("the association ended before the C-STORE response")
        return status.Status
