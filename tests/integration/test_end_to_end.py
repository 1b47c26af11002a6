"""One clinic day through the real daemon: folder, DICOM, browser, serial, a power cut, and export."""

from playwright.sync_api import expect

from support.cli import read_csv, run_cli
from support.hardware import FakeSerialDevice, FakeUsbDrive
from support.images import make_dicom, make_jpeg
from support.polling import wait_until


def test_end_to_end_screening_and_export(appliance, page, tmp_path):
    lamp, scanner, printer = (FakeSerialDevice(tmp_path / name) for name in ("lamp", "scanner", "printer"))
    usb_drive = FakeUsbDrive(tmp_path)
    appliance.env = usb_drive.env
    appliance.settings = f'[serial]\nlamp = "{lamp.link}"\nscanner = "{scanner.link}"\nprinter = "{printer.link}"'
    appliance.start("--dicom-port=0")
    wait_until(lambda: all(appliance.get_status()["serial"].values()))
    page.goto(appliance.url)

    def wait_for_text(text):
        expect(page.locator(".action h1")).to_contain_text(text, timeout=30_000)

    # A scanned patient, a retake, and a clear result with its slip.
    scanner.write(b"00731\r\n")
    wait_for_text("Photograph the right eye")
    appliance.write_and_wait("IMG_0001.JPG", make_jpeg("blurred", "right"))
    wait_for_text("Retake")
    wait_until(lambda: lamp.get_lit_segments() == {"yellow": "on"})
    appliance.write_and_wait("IMG_0002.JPG", make_jpeg(laterality="right"))
    wait_for_text("Photograph the left eye")
    appliance.write_and_wait("IMG_0003.JPG", make_jpeg())
    wait_for_text("No referral")
    wait_until(lambda: b"00731" in printer.read_received() and b"12 months" in printer.read_received())

    # A DICOM camera: one diseased eye refers at once, and the lamp does not reveal it.
    assert appliance.send_dicom(make_dicom("HOSP12", kind="sick")) == 0
    wait_for_text("Refer")
    wait_until(lambda: lamp.get_lit_segments() == {"green": "on"})

    # The power fails between a patient's two eyes, and the camera keeps writing.
    appliance.write_and_wait("CUT3_OD.jpg", make_jpeg(laterality="right"))
    appliance.kill()
    expect(page.get_by_text("No connection to Eyepost")).to_be_visible(timeout=30_000)
    appliance.write_to_inbox("CUT3_OS.jpg", make_jpeg())
    appliance.start("--port", appliance.url.strip("/").rpartition(":")[2])
    wait_for_text("No referral")

    # A cataract: three failed attempts.
    for attempt in range(3):
        appliance.write_and_wait(f"HAZE4_R_{attempt}.jpg", make_jpeg("hazy", "right"))
    wait_for_text("could not be graded")

    # The programme lead merges the USB drive.
    page.get_by_role("link", name="Export").click()
    page.get_by_label("Passphrase for the files").fill("the lead knows this")
    page.get_by_label("Type it again").fill("the lead knows this")
    page.get_by_role("button", name="Write to the stick").click()
    expect(page.get_by_text("safe to remove")).to_be_visible(timeout=30_000)
    run_cli("merge", usb_drive.directory, "--out", tmp_path / "all", env={"EYEPOST_PASSPHRASE": "the lead knows this"})
    outcomes = {row["patient"]: row["outcome"] for row in read_csv(tmp_path / "all" / "visits.csv")}
    assert outcomes == appliance.get_outcomes()
    assert [row["patient"] for row in read_csv(tmp_path / "all" / "referrals.csv")] == ["HOSP12", "HAZE4"]
    assert (outcomes["00731"], outcomes["CUT3"], len(appliance.list_photos())) == ("no_referral", "no_referral", 9)
    assert not any(patient in appliance.read_log() for patient in outcomes)
