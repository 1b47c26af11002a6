"""`eyepost doctor`: the running service, storage, and serial adapters in a fake sysfs."""

import json
import os
import sys

import pytest

from eyepost import config
from eyepost.checks.serial_ports import check_ch340_drivers, check_serial_ports
from eyepost.checks.storage import check_disk_encryption
from support.cli import run_cli
from support.environment import REPOSITORY_ROOT
from support.polling import wait_until


def parse_checks(report):
    return {check["name"]: check for check in json.loads(report)["checks"]}


def add_usb_adapter(root, index, usb_id=("1a86", "7523"), driver="ch341", serial_number=None):
    """Create the sysfs entries, device node and by-path link of ttyUSB`index`. Returns the node and the link."""
    usb_device = root / "sys/bus/usb/devices" / f"1-{index}"
    interface = usb_device / f"1-{index}:1.0"
    (tty := interface / f"ttyUSB{index}/tty/ttyUSB{index}").mkdir(parents=True)
    for name, value in (("idVendor", usb_id[0]), ("idProduct", usb_id[1]), ("serial", serial_number)):
        if value:
            (usb_device / name).write_text(f"{value}\n")
    if driver:
        (interface / "driver").symlink_to(f"../../drivers/{driver}")
    node, by_path_link = root / "dev" / tty.name, root / f"dev/serial/by-path/usb-0:{index}:1.0-port0"
    for link, target in ((root / "sys/class/tty" / tty.name, tty), (by_path_link, node)):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    node.touch()
    return node, by_path_link


def test_doctor_service_without_gpu_access_reports_service_backend(appliance):
    fake_runtime = {"PYTHONPATH": f"{REPOSITORY_ROOT}/tests/gpu/fakes:{os.environ.get('PYTHONPATH', '')}"}
    (faults_path := appliance.root / "faults.json").write_text(json.dumps({"init": "fail"}))
    appliance.env = fake_runtime | {"FAKE_GPU_FAULTS": str(faults_path)}
    appliance.start()
    wait_until(lambda: "TensorRT fp16" in appliance.get_status()["backend_note"], 60)
    checks = parse_checks(run_cli("doctor", "--json", "--data", appliance.data_directory, env=fake_runtime).stdout)
    assert (checks["gpu"]["level"], checks["service"]["level"], checks["backend"]["level"]) == ("ok", "ok", "warn")
    assert checks["backend"]["detail"].startswith("the service runs on onnxruntime-cpu int8, because TensorRT int8")


def test_doctor_service_alert_fails_until_service_stops(running_appliance):
    running_appliance.inbox.rmdir()
    wait_until(lambda: "inbox_missing" in running_appliance.get_status()["alerts"])
    checks = parse_checks(run_cli("doctor", "--json", "--data", running_appliance.data_directory, exit_code=1).stdout)
    assert (checks["service alert"]["level"], checks["service alert"]["detail"]) == ("FAIL", "inbox_missing")
    running_appliance.kill()
    checks = parse_checks(run_cli("doctor", "--json", "--data", running_appliance.data_directory).stdout)
    assert checks["service"]["detail"].startswith("not running")


def test_doctor_unmounted_share_and_unassigned_address_are_named(namespace, tmp_path):
    namespace.override_file("/etc/fstab", f"//camera/photos {tmp_path}/share cifs nofail 0 0\n")
    (config_path := tmp_path / "site.toml").write_text(
        f'[inbox]\nfolder = "{tmp_path}/share"\n[dicom]\nhost = "192.0.2.1"\nport = 104\nsenders = ["192.0.2.1"]'
    )
    report = namespace.run(sys.executable, "-m", "eyepost", "doctor", "--json", "--config", config_path, exit_code=1)
    checks = parse_checks(report)
    assert "x-systemd.automount" in checks["camera folder"]["fix"]
    assert checks["dicom.host"]["detail"] == "no interface has the address 192.0.2.1"


@pytest.mark.parametrize(("device_types", "expected_level"), [("part disk", "warn"), ("lvm crypt part disk", "ok")])
def test_check_disk_encryption_level_follows_device_stack(tmp_path, monkeypatch, device_types, expected_level):
    (tmp_path / "lsblk").write_text(f"#!/bin/sh\nprintf '%s\\n' {device_types}\n")
    (tmp_path / "lsblk").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert [check.level for check in check_disk_encryption(tmp_path)] == [expected_level]


@pytest.mark.parametrize(("driver", "expected_level"), [(None, "warn"), ("usbfs", "warn"), ("ch341", "ok")])
def test_check_ch340_drivers_missing_driver_is_named(tmp_path, driver, expected_level):
    add_usb_adapter(tmp_path, 1, driver=driver)
    add_usb_adapter(tmp_path, 2, usb_id=("0403", "6001"), driver=None)
    (check,) = check_ch340_drivers(tmp_path)
    assert (check.level, "ch341" in check.fix) == (expected_level, expected_level == "warn")


def test_check_serial_ports_no_serial_number_suggests_by_path_link(tmp_path):
    lamp_node, lamp_link = add_usb_adapter(tmp_path, 1)
    scanner_node, _ = add_usb_adapter(tmp_path, 2, serial_number="A50285BI")
    _, printer_link = add_usb_adapter(tmp_path, 3)
    settings = config.SerialConfig(lamp=str(lamp_node), scanner=str(scanner_node), printer=str(printer_link))
    lamp, scanner, printer = check_serial_ports(settings, tmp_path)
    assert (lamp.level, scanner.level, printer.level) == ("warn", "ok", "ok")
    assert lamp.fix == f'Set serial.lamp = "{lamp_link}".'


def test_check_serial_ports_shared_adapter_fails(tmp_path):
    node, link = add_usb_adapter(tmp_path, 1)
    checks = check_serial_ports(config.SerialConfig(lamp=str(link), printer=str(node)), tmp_path)
    assert [check.level for check in checks] == ["ok", "FAIL"]
