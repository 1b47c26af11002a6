"""The lamp, the scanner and the printer, over pseudo-terminals."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont

from eyepost.config import load_config
from eyepost.devices.scanner import ScanBuffer
from eyepost.devices.slip import render_slip
from eyepost.metadata.photo_metadata import normalize_patient_id
from support.environment import skip_or_fail
from support.hardware import FakeSerialDevice
from support.images import make_jpeg
from support.polling import wait_until
from support.stores import add_visit, create_store


@pytest.fixture
def appliance_with_serial_devices(appliance):
    devices = {name: FakeSerialDevice(appliance.root / name) for name in ("lamp", "scanner", "printer")}
    appliance.settings = "[serial]\n" + "".join(f'{name} = "{device.link}"\n' for name, device in devices.items())
    appliance.start()
    wait_until(lambda: all(appliance.get_status()["serial"].values()))
    return appliance, *devices.values()


def test_lamp_signal_depends_on_quality_not_grade(appliance_with_serial_devices):
    appliance, lamp, _, _ = appliance_with_serial_devices
    assert wait_until(lamp.read_received)[:4] == bytes([0x21, 0x22, 0x24, 0x28])
    for name, kind, expected_segments in (
        ("1_L.jpg", "sick", {"green": "on"}),
        ("2_L.jpg", "blurred", {"yellow": "on"}),
        ("3_L.jpg", "healthy", {"green": "on"}),
    ):
        before = len(lamp.read_received())
        appliance.write_and_wait(name, make_jpeg(kind))
        wait_until(lambda expected_segments=expected_segments: lamp.get_lit_segments() == expected_segments)
        assert (0x18 in lamp.read_received()[before:]) == (kind == "blurred")
    appliance.inbox.rename(appliance.root / "away")
    wait_until(lambda: lamp.get_lit_segments() == {"red": "blink"})
    appliance.stop()
    assert lamp.get_lit_segments() == {}


def test_serial_devices_unplugged_alert_and_screening_continues(appliance_with_serial_devices):
    appliance, lamp, scanner, printer = appliance_with_serial_devices
    for device in (lamp, scanner, printer):
        device.unplug()
    wait_until(lambda: appliance.get_status()["alerts"] == ["lamp", "scanner", "printer"])
    appliance.write_and_wait("1_R.jpg", make_jpeg(laterality="right"))
    appliance.write_and_wait("1_L.jpg", make_jpeg())
    assert appliance.get_outcomes() == {"1": "no_referral"}
    for device in (lamp, scanner, printer):
        device.plug()
    wait_until(lambda: not appliance.get_status()["alerts"] and lamp.get_lit_segments() == {"green": "on"})
    scanner.write(b"00")
    time.sleep(0.05)
    scanner.write(b"42")  # with no line terminator, the idle timeout ends the scan
    wait_until(lambda: "0042" in appliance.get_outcomes())
    assert not printer.read_received()
    appliance.post("visits/1/slip")
    assert b"No referral" in wait_until(
        lambda: printer.read_received().endswith(b"\x1dVB\x00") and printer.read_received()
    )


@given(st.binary(max_size=600) | st.text("07\r\n", max_size=30).map(str.encode), st.integers(1, 40))
def test_scan_buffer_any_chunk_size_gives_same_scans(content, chunk_size):
    single_buffer, chunked_buffer = ScanBuffer(), ScanBuffer()
    scans = [
        scan
        for start in range(0, len(content), chunk_size)
        for scan in chunked_buffer.parse_chunk(content[start : start + chunk_size])
    ] + chunked_buffer.flush()
    assert list(filter(None, scans)) == list(filter(None, single_buffer.parse_chunk(content) + single_buffer.flush()))
    assert all(scan == normalize_patient_id(scan) for scan in scans)


def test_scan_buffer_framed_and_invalid_scans_are_parsed():
    assert ScanBuffer().parse_chunk(b"007\r\n\r\n\x02A-1\x03\r\xff\xfe\n" + b"9" * 500 + b"\n") == [
        "007",
        "A-1",
        None,
        None,
    ]


def test_render_slip_control_characters_are_not_commands(tmp_path):
    repository = create_store(tmp_path)
    add_visit(repository, "Ñ-1", 0, 3)
    printed = render_slip(
        repository.get_visit(1),
        load_config(None, site={"language": "es", "name": "Post\x1bp\x00", "refer_to": "Больница"}),
    )
    assert "Paciente: Ñ-1".encode("cp850") in printed
    assert "Retinopatía grave".encode("cp850") in printed.replace(b"\n", b" ")
    assert b"\x1bp" not in printed.partition(b"\x1dv0")[0]
    assert b"\x1dv0\x00\x30\x00\x20\x00" in printed


def render_patient_slip(data_directory, patient_id):
    add_visit(repository := create_store(data_directory), patient_id, 0, 0)
    return render_slip(repository.get_visit(1), load_config(None))


def test_render_slip_leaves_chinese_mode_after_reset(tmp_path):
    assert render_patient_slip(tmp_path, "1").startswith(b"\x1b@\x1c.\x1bt\x02")


@pytest.mark.parametrize(("script", "patient_ids"), [("Devanagari", ("सीता", "गीता")), ("Thai", ("มาลี", "มานี"))])
def test_render_slip_ids_of_equal_length_give_distinct_rasters(tmp_path, script, patient_ids):
    try:
        ImageFont.truetype(f"NotoSans{script}-Regular.ttf")
    except OSError:
        skip_or_fail("fonts-noto-core")
    first, second = (render_patient_slip(tmp_path / patient_id, patient_id) for patient_id in patient_ids)
    assert first != second
    assert b"\x1dv0" in first


def test_render_slip_character_in_no_font_is_escaped(tmp_path):
    assert b"Patient: A\\U00020000" in render_patient_slip(tmp_path, "A\U00020000")
