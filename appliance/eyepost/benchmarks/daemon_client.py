"""Start a daemon on loopback, and long-poll it as the page's script does."""

import io
import json
import os
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from werkzeug.datastructures import FileStorage
from werkzeug.test import encode_multipart

from eyepost.errors import EyepostError

EYEPOST_COMMAND = (sys.executable, "-m", "eyepost")
_TIMEOUT_SECONDS = 30


class DaemonClient:
    def __init__(self, url: str, pid: int, inbox: Path, start_ms: float) -> None:
        self._url, self.inbox, self.start_ms = url, inbox, start_ms
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )
        self._process = psutil.Process(pid)

    def open_session(self) -> "DaemonClient":
        """Return a client of the same daemon with cookies of its own, for use in another thread."""
        return DaemonClient(self._url, self._process.pid, self.inbox, self.start_ms)

    def post_form(self, path: str, **fields: str) -> None:
        """Submit a form of the page. Raises `HTTPError` if the daemon refuses it."""
        body = urllib.parse.urlencode(fields | {"token": self._get_csrf_token()}).encode()
        self._opener.open(self._url + path, body, _TIMEOUT_SECONDS).close()

    def get_text(self, path: str) -> str:
        """Return the body of a GET of `path`, relative to the page's URL."""
        with self._opener.open(self._url + path, timeout=_TIMEOUT_SECONDS) as response:
            return response.read().decode()

    def get_json(self, path: str) -> Any:
        """Return the decoded body of `/api/<path>`."""
        return json.loads(self.get_text(f"api/{path}"))

    def prepare_inbox_write(self, patient_id: str, content: bytes) -> Callable[[], object]:
        """Return a function that writes `content` to the inbox, as the left eye of `patient_id`."""
        return lambda: (self.inbox / f"{patient_id}_L.jpg").write_bytes(content)

    def prepare_upload(self, patient_id: str, content: bytes) -> Callable[[], object]:
        """Return a function that uploads `content`, as the left eye of `patient_id`."""
        token = self._get_csrf_token()
        boundary, body = encode_multipart(
            {"token": token, "photos": FileStorage(io.BytesIO(content), f"{patient_id}_L.jpg")}
        )
        request = urllib.request.Request(
            self._url + "upload", body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        )
        return lambda: self._opener.open(request, timeout=_TIMEOUT_SECONDS).read()

    def measure_latency_ms(self, patient_id: str, send: Callable[[], object]) -> float:
        """Return the milliseconds from calling `send` until the page shows the verdict for `patient_id`."""
        time.sleep(0.15)
        start_time, state_version = time.perf_counter(), ""
        send()
        while time.perf_counter() - start_time < _TIMEOUT_SECONDS:
            if html := self.get_text(f"?since={state_version}"):
                if f">{patient_id}<" in html and "action busy" not in html:
                    return 1000 * (time.perf_counter() - start_time)
                state_version = re.findall(r'data-state-version="(\w+)"', html)[0]
        raise EyepostError(f"A photo got no verdict in {_TIMEOUT_SECONDS} seconds.")

    def get_resident_mb(self) -> float:
        """Return the resident memory of the daemon and its workers."""
        return sum(process.memory_info().rss for process in self._list_processes()) / 1e6

    def measure_idle_cpu_percent(self, seconds: float = 10) -> float:
        """Return the CPU use of the daemon and its workers over `seconds`, as a percentage of one core."""
        time.sleep(4)
        start_cpu_seconds = self._get_cpu_seconds()
        time.sleep(seconds)
        return 100 * (self._get_cpu_seconds() - start_cpu_seconds) / seconds

    def _get_csrf_token(self) -> str:
        return re.findall(r'name="token" value="([^"]+)"', self.get_text(""))[0]

    def _get_cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._list_processes())  # user and system

    def _list_processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children()]


@contextmanager
def start_daemon(root: Path, environment: Mapping[str, str] | None = None) -> Iterator[DaemonClient]:
    """Run `eyepost serve` on `root`/data and `root`/inbox, with `environment` added, until the block ends."""
    directories = f"--data={root / 'data'}", f"--inbox={root / 'inbox'}"
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*EYEPOST_COMMAND, "serve", *directories, "--port=0", "--dicom-port=0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env={**os.environ, **(environment or {})},
    ) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise EyepostError("The appliance did not start. `eyepost doctor` may say why.")
            yield DaemonClient(line.split()[-1], process.pid, root / "inbox", 1000 * (time.perf_counter() - start_time))
        finally:
            process.terminate()
