"""The page, in real Chromium."""

import os
import signal
import subprocess
import sys
from datetime import date

import pytest
from axe_playwright_python.sync_playwright import Axe
from babel.messages import extract, pofile
from playwright.sync_api import expect

from eyepost.i18n.translation import CATALOGUE_DIRECTORY
from support.environment import REPOSITORY_ROOT
from support.hardware import FakeUsbDrive
from support.images import encode_dicom, make_dicom, make_jpeg

expect.set_options(timeout=20_000)


def locate_next_action(page):
    return page.locator(".action h1")


def test_now_page_live_update_preserves_typed_input(running_appliance, page):
    page.goto(running_appliance.url)
    expect(locate_next_action(page)).to_have_text("Ready for the next patient")
    page.keyboard.type("half typed")
    running_appliance.write_and_wait("7_R.jpg", make_jpeg("dark", "right"))
    expect(locate_next_action(page)).to_have_text("Retake the right eye")
    expect(page.locator(".action")).to_contain_text("Darken the room")
    running_appliance.write_and_wait("7_R_2.jpg", make_jpeg("sick", "right"))
    expect(locate_next_action(page)).to_contain_text("Refer")
    expect(page.locator(".action")).to_contain_text("Photograph the left eye")
    assert page.locator(".preview .annotation").count() > 10
    assert (
        page.request.get(running_appliance.url + page.locator("image").get_attribute("href")[1:]).headers[
            "content-type"
        ]
        == "image/jpeg"
    )
    expect(page.get_by_label("Next patient's id")).to_have_value("half typed")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_now_page_lost_connection_hides_result(running_appliance, page, signal_number):
    running_appliance.write_and_wait("7_R.jpg", make_jpeg(laterality="right"))
    running_appliance.write_and_wait("7_L.jpg", make_jpeg())
    page.goto(running_appliance.url)
    expect(locate_next_action(page)).to_have_text("No referral")
    os.kill(running_appliance.process.pid, signal_number)
    expect(page.get_by_text("No connection to Eyepost")).to_be_visible()
    expect(locate_next_action(page)).to_be_hidden()
    running_appliance.kill()
    running_appliance.start("--port", running_appliance.url.strip("/").rpartition(":")[2])
    expect(locate_next_action(page)).to_have_text("Ready for the next patient")


def test_forms_assignment_and_review_produce_referral_letter(running_appliance, page):
    page.goto(running_appliance.url)
    page.get_by_label("Photos or a ZIP").set_input_files(
        {"name": "IMG_1.jpg", "mimeType": "image/jpeg", "buffer": make_jpeg()}
    )
    page.get_by_role("button", name="Upload").click()
    expect(locate_next_action(page)).to_have_text("Whose photo is this?")
    page.get_by_label("Patient id", exact=True).fill("0042")
    page.get_by_role("button", name="Confirm").click()
    expect(locate_next_action(page)).to_have_text("Photograph the right eye")
    page.get_by_role("link", name="Left eye: details").click()
    page.get_by_label("Clinician's name").fill("Clinician 1")
    page.get_by_label("Retinopathy").select_option("2")
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("table")).to_contain_text("Clinician 1")
    assert running_appliance.get_outcomes() == {"0042": "refer"}
    page.get_by_role("link", name="Today").click()
    page.get_by_role("searchbox").fill("004")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="0042").click()
    page.get_by_role("link", name="Referral letter").click()
    expect(page.get_by_role("article")).to_contain_text("within 90 days")


def test_now_page_answers_same_patient_and_date_in_one_tap_each(running_appliance, page):
    page.set_viewport_size({"width": 800, "height": 480})
    page.goto(running_appliance.url)
    for laterality in ("right", "left"):
        running_appliance.write_and_wait(f"F1_20200101_{laterality}.jpg", make_jpeg(laterality=laterality))
    expect(locate_next_action(page)).to_have_text("Was this photo taken today?")
    page.get_by_role("button", name="Taken today").click()
    expect(locate_next_action(page)).to_have_text("No referral")
    running_appliance.write_and_wait("IMG_1.jpg", make_jpeg("sick"))
    expect(locate_next_action(page)).to_have_text("Is this still F1?")
    assert not (result := Axe().run(page)).violations_count, result.generate_report()
    expect(button := page.get_by_role("button", name="Yes, it is F1")).to_be_in_viewport()
    button.click()
    expect(locate_next_action(page)).to_contain_text("Refer")


def test_pages_narrow_viewport_are_accessible_and_escape_html(appliance, page):
    appliance.env = FakeUsbDrive(appliance.root).env
    appliance.start()
    html_payload = '<img src=x onerror="alert(1)">'
    for name, content in {
        "a.dcm": encode_dicom(make_dicom(html_payload, kind="sick", StudyDate="20260101")),
        "b.dcm": encode_dicom(make_dicom(html_payload, StudyDate=f"{date.today():%Y%m%d}")),
        "<i>.jpg": make_jpeg("hazy"),
        "c.dcm": encode_dicom(make_dicom("C", kind="sick", PatientName=html_payload)),
        "d.dcm": encode_dicom(make_dicom("C", "right", PatientName="Other^Name")),
        "e.dcm": encode_dicom(make_dicom(html_payload + "2", kind="sick")),
    }.items():
        appliance.write_and_wait(name, content)
    appliance.write_and_wait("IMG_1.jpg", make_jpeg(laterality="right"))
    appliance.write_and_wait("F_L.jpg", make_jpeg("sick"))
    assert "Earlier visits" in appliance.get("visits/2").text
    for language, width in (("en", 800), ("es", 360)):
        page.set_viewport_size({"width": width, "height": 480})
        page.goto(f"{appliance.url}language/{language}")
        for path in (
            "",
            "today",
            "figures",
            "export",
            "device",
            "visits/1",
            "visits/2",
            "visits/1/letter",
            "visits/5/letter",
            "photos/1",
            "missing",
        ):
            page.goto(appliance.url + path)
            assert not (result := Axe().run(page)).violations_count, result.generate_report()
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path
            assert not page.locator("main img, main i, main b").count()
    page.goto(appliance.url + "visits/1")
    expect(locate_next_action(page)).to_contain_text("Derivar")


def test_spanish_catalogue_covers_exactly_the_extracted_messages():
    methods = [("**.py", "python"), ("web/templates/*.html", "jinja2")]
    message_ids = {
        result[2]
        for result in extract.extract_from_dir(
            REPOSITORY_ROOT / "appliance/eyepost", methods, keywords={"_": None, "N_": None}
        )
    }
    with (CATALOGUE_DIRECTORY / "es.po").open("rb") as file:
        catalogue = pofile.read_po(file)
    assert {message.id for message in catalogue if message.id and message.string} == message_ids
    assert not list(catalogue.check())


def test_demo_command_shows_retake_and_finished_visit(page):
    with subprocess.Popen(
        [sys.executable, "-m", "eyepost", "demo", "--port=0", "--pause=3"], stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            url = demo.stdout.readline().split()[-1]
            page.goto(url)
            expect(locate_next_action(page)).to_have_text("No referral")
            assert [photo["status"] for photo in page.request.get(url + "api/photos").json()] == [
                "graded",
                "graded",
                "retake",
            ]
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
