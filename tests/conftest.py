import os

import pytest
from hypothesis import HealthCheck, settings

from eyepost import Screener
from support.appliance import Appliance
from support.environment import require_program

os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # torch's idle threads would spin against the daemons under test
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def screener():
    with Screener() as screener:
        yield screener


@pytest.fixture
def grade_bytes(screener, tmp_path):
    def write_and_grade(content, name="photo"):
        (tmp_path / name).write_bytes(content)
        return screener.grade(tmp_path / name)

    return write_and_grade


@pytest.fixture
def appliance(tmp_path):
    """A real daemon, not yet started."""
    daemon = Appliance(tmp_path)
    yield daemon
    daemon.stop()
    assert "Traceback" not in daemon.read_log()
    assert "failed with" not in daemon.read_log()


@pytest.fixture
def running_appliance(appliance):
    return appliance.start()


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        chromium = playwright.chromium.launch(
            executable_path=require_program("chromium", "chromium-browser", "google-chrome"), args=flags
        )
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """On a 7-inch screen. A script error, a policy violation or a request to another host fails the test."""
    context = browser.new_context(viewport={"width": 1024, "height": 600}, ignore_https_errors=True)
    context.set_default_timeout(20_000)
    browser_page, errors = context.new_page(), []
    browser_page.on("pageerror", errors.append)
    browser_page.on(
        "console", lambda message: "Content Security Policy" in message.text and errors.append(message.text)
    )
    browser_page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
    yield browser_page
    context.close()
    assert not errors
