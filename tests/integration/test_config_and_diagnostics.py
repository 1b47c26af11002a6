"""Settings, the clock, sensors, `doctor`, and the systemd files."""

import json
import os
import subprocess
from datetime import datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepost.config import Config, load_config
from eyepost.devices import thermal
from eyepost.errors import EyepostError
from eyepost.store import clock
from eyepost.store.database import Database
from support.cli import run_cli
from support.environment import REPOSITORY_ROOT, require_program
from support.images import make_jpeg
from support.stores import add_visit, create_store

SETTING_KEYS = [
    (table.name, key) for table in msgspec.structs.fields(Config) for key in table.type.__struct_encode_fields__
]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[latency]\ngate_msec = 1", "gate_msec"),
        ("[printer]", "printer"),
        ("[visits]\ntries = 0", "visits.tries"),
        ("[inbox]\nname_pattern = '('", "name_pattern"),
        ("[dicom]\nhost = '0.0.0.0'", "senders"),
        ("[site\n", "line 1"),
    ],
)
def test_serve_invalid_setting_exits_and_names_it(tmp_path, text, expected_text):
    (tmp_path / "site.toml").write_text(text)
    assert (
        expected_text
        in run_cli("serve", "--data", tmp_path / "data", "--config", tmp_path / "site.toml", exit_code=1).stderr
    )
    assert not (tmp_path / "data").exists()


@given(
    st.sampled_from(SETTING_KEYS),
    st.text(max_size=20) | st.sampled_from(["0", "-1", "nan", "1e99", "[]", "['x']", "''", "'('", "true", "{}"]),
)
def test_load_config_arbitrary_value_loads_or_names_the_file(tmp_path, key, value):
    (path := tmp_path / "site.toml").write_text(f"[{key[0]}]\n{key[1]} = {value}", "utf-8-sig")
    try:
        assert isinstance(load_config(path, web={"port": 1}), Config)
    except EyepostError as error:
        assert str(path) in str(error)


def test_settings_are_documented_and_example_loads():
    manual = (REPOSITORY_ROOT / "docs" / "settings.md").read_text()
    assert [key for key in SETTING_KEYS if f"`{key[0]}.{key[1]}`" not in manual] == []
    assert load_config(REPOSITORY_ROOT / "systemd" / "eyepost.toml").web.host == "127.0.0.1"


def test_clock_at_1970_is_invalid_until_set(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "time", SimpleNamespace(**vars(clock.time) | {"time": lambda: 60.0}))
    db = Database(tmp_path, create=True)
    assert not clock.Clock(db).get_timestamp().clock_valid
    clock.Clock(db).set_time(1_900_000_000)
    restarted = clock.Clock(db).get_timestamp()
    assert restarted.clock_valid
    assert restarted.unix_time == pytest.approx(1_900_000_000, abs=60)


def test_daemon_clock_jumps_preserve_order_and_visits(appliance):
    db = Database(appliance.data_directory, create=True)
    db.set_metadata("newest_time", str(clock.MAX_UNIX_TIME - 1))
    assert appliance.start().get_status()["alerts"] == ["clock"]
    for name, laterality, days in (("1_R.jpg", "right", 400), ("2_L.jpg", "left", 800), ("1_L.jpg", "left", 0)):
        appliance.post("device/clock", time=f"{datetime.now() + timedelta(days):%Y-%m-%dT%H:%M}", confirmed="")
        appliance.write_and_wait(name, make_jpeg(laterality=laterality))
    assert [photo["file"] for photo in appliance.list_photos()] == ["1_L.jpg", "2_L.jpg", "1_R.jpg"]
    assert (appliance.get_outcomes()["1"], appliance.get_status()["alerts"]) == ("no_referral", [])
    assert appliance.post("device/clock", time="1970-01-02T00:00").status_code == 422


def test_read_temperature_offline_sensor_is_skipped(tmp_path):
    (offline_zone := tmp_path / "thermal_zone2").mkdir()
    os.mkfifo(offline_zone / "temp")
    writer = os.open(offline_zone / "temp", os.O_RDWR)  # an empty pipe answers EAGAIN, as a Jetson's offline zones do
    assert thermal.read_temperature(tmp_path) is None
    (online_zone := tmp_path / "thermal_zone0").mkdir()
    for name, value in {"temp": "91500", "trip_point_0_type": "passive", "trip_point_0_temp": "99000"}.items():
        (online_zone / name).write_text(value + "\n")
    assert thermal.read_temperature(tmp_path) == (91.5, True)
    os.close(writer)


def test_doctor_broken_deployment_reports_fixes_without_patient_data(tmp_path):
    assert "passes its self-test" in run_cli("doctor").stdout
    repository = create_store(tmp_path / "data")
    (tmp_path / "data" / add_visit(repository, "SECRET", 0, 0)[0].ingest_metadata.blob_path).unlink()
    (tmp_path / "site.toml").write_text('[serial]\nlamp = "/nowhere"\n[web]\nhost = "0.0.0.0"')
    completed_process = run_cli(
        "doctor",
        "--data",
        tmp_path / "data",
        "--inbox",
        tmp_path / "gone",
        "--config",
        tmp_path / "site.toml",
        "--json",
        exit_code=1,
    )
    fixes = {check["name"] for check in json.loads(completed_process.stdout)["checks"] if check["fix"]}
    assert {"photo files", "camera folder", "lamp", "passphrase"} <= fixes
    assert "SECRET" not in completed_process.stdout


def test_systemd_units_pass_verification(tmp_path):
    units = []
    for unit in (REPOSITORY_ROOT / "systemd").glob("*.service"):  # the verifier wants the program to exist
        units.append(copy := tmp_path / unit.name)
        copy.write_text(unit.read_text().replace("/opt/eyepost/current/bin/eyepost", "/bin/true"))
    completed_process = subprocess.run(
        [require_program("systemd-analyze"), "verify", *units], capture_output=True, text=True
    )
    assert (
        completed_process.returncode,
        [line for line in completed_process.stderr.splitlines() if "eyepost" in line],
    ) == (0, [])
