"""Authentication, CSRF protection, the Host check and request limits."""

import re
import stat
import time
from types import SimpleNamespace

import pytest

from eyepost import config, limits
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.service import build_appliance
from eyepost.web.app import make_app
from support.cli import run_cli
from support.images import make_jpeg

PASSPHRASE = "four plain words here"


def set_passphrase(data_directory, passphrase=PASSPHRASE, exit_code=0):
    return run_cli(
        "passphrase", "page", "--data", data_directory, env={"EYEPOST_PASSPHRASE": passphrase}, exit_code=exit_code
    )


def test_access_control_cross_origin_request_is_rejected(running_appliance):
    assert running_appliance.get("api/photos", headers={"Host": "evil.example"}).status_code == 400
    assert running_appliance.http.post(running_appliance.url + "visits", data={"patient": "1"}).status_code == 403
    running_appliance.http.headers["Origin"] = "http://evil.example"
    assert running_appliance.post("visits", patient="1").status_code == 403
    del running_appliance.http.headers["Origin"]
    assert running_appliance.get_outcomes() == {}
    headers = running_appliance.get().headers
    assert "default-src 'self'" in headers["Content-Security-Policy"]
    assert headers["Cache-Control"] == "no-store"
    assert stat.S_IMODE(running_appliance.data_directory.stat().st_mode) == 0o700


def test_endpoints_invalid_input_return_4xx(running_appliance):
    running_appliance.write_and_wait("1_L.jpg", make_jpeg())
    for path, status in {
        "api/photos?limit=x": 400,
        "api/photos?limit=-1": 400,
        f"photos/{2**70}": 404,
        "visits/9": 404,
        "language/xx": 404,
    }.items():
        assert running_appliance.get(path).status_code == status
    assert running_appliance.get(f"api/photos?limit={10**30}").json()
    assert running_appliance.post("visits", patient="x" * 2 * limits.MAX_FORM_BYTES).status_code == 413
    for path, form in (
        ("visits", {"patient": "a\x1b"}),
        ("photos/1/review", {"who": "x", "grade": "9"}),
        ("device/clock", {"time": "soon"}),
        ("upload", {}),
    ):
        assert running_appliance.post(path, **form).status_code == 422


def test_login_with_passphrase_is_required_and_rate_limited(appliance):
    assert "12 characters" in set_passphrase(appliance.data_directory, "short", exit_code=1).stderr
    set_passphrase(appliance.data_directory)
    assert PASSPHRASE not in (appliance.data_directory / "secrets" / "page-passphrase-hash").read_text()
    appliance.start()
    assert all(appliance.get(path).url.endswith("/login") for path in ("", "today", "photos/1/preview.jpg"))
    assert appliance.get("api/photos").status_code == 401
    assert appliance.get("api/photos", auth=("", PASSPHRASE)).json() == []
    appliance.post("login", passphrase=PASSPHRASE)
    assert appliance.list_photos() == []
    set_passphrase(appliance.data_directory, PASSPHRASE + " anew")
    assert [appliance.post("login", passphrase="a guess").status_code for _ in range(6)] == [401] * 5 + [429]
    assert appliance.get("api/photos").status_code == 401


def test_serve_on_network_without_passphrase_exits_1(tmp_path):
    assert (
        "needs a passphrase" in run_cli("serve", "--data", tmp_path, "--host=0.0.0.0", "--port=0", exit_code=1).stderr
    )


def test_csrf_token_after_clock_step_is_unchanged_and_valid(station, monkeypatch):
    pattern = r'name="token" value="([^"]+)"'
    token = re.search(pattern, station.get_html())[1]
    monkeypatch.setattr("itsdangerous.TimestampSigner.get_timestamp", lambda _: int(time.time()) + 86400)
    assert re.search(pattern, station.get_html())[1] == token
    assert station.client.post("/visits", data={"token": token, "patient": "A"}).status_code == 303
    assert station.client.post("/visits", data={"token": token[1:], "patient": "B"}).status_code == 403


@pytest.fixture
def network_client(tmp_path):
    set_passphrase(tmp_path)
    settings = config.load_config(None, web={"host": "0.0.0.0"})
    return make_app(build_appliance(tmp_path, settings, WorkerSupervisor(tmp_path, settings.model))).test_client()


def test_access_control_on_network_sets_secure_cookie_and_limits_rate(network_client, monkeypatch):
    monkeypatch.setattr("eyepost.web.rate_limiter.time", SimpleNamespace(monotonic=lambda: 0))
    assert re.search("Secure.*HttpOnly.*SameSite=Strict", network_client.get("/login").headers["Set-Cookie"])
    statuses = [network_client.get("/api/status").status_code for _ in range(5 * limits.MAX_REQUESTS_PER_SECOND)]
    assert statuses[-2:] == [401, 429]
