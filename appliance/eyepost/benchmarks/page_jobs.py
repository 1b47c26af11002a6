"""Run an export, a backup or a bundle install from the page, as an operator does, and check that it succeeded."""

import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from urllib.error import HTTPError

from msgspec.structs import replace

from eyepost.benchmarks.daemon_client import DaemonClient
from eyepost.benchmarks.simulated_drive import SimulatedUsbDrive
from eyepost.bundle import signing
from eyepost.bundle.archive import SUFFIX, Bundle, write_bundle
from eyepost.errors import EyepostError
from eyepost.exports.archive import find_archives
from eyepost.inference.bundle_store import BundleStore
from eyepost.store import secrets

_TIMEOUT_SECONDS = 600
_MAX_POST_ATTEMPTS = 100


class PageJobs:
    """Stores an export passphrase and a trusted key in `root`/data. Each method blocks until its job has ended."""

    def __init__(self, root: Path, client: DaemonClient, drive: SimulatedUsbDrive) -> None:
        self._client, self._drive = client, drive
        secrets.write_secret(root / "data", "export-passphrase", "benchmark passphrase")
        BundleStore(root / "data").trust_key(signing.generate_key(root / "key"))
        shipped, bundles = Bundle(), []
        for version in ("a", "b"):  # installed in turn, so that the daemon replaces its worker each time
            manifest = replace(shipped.manifest, version=version)
            bundles.append(write_bundle(root / f"{version}{SUFFIX}", manifest, shipped.read_members()))
            signing.sign_bundle(bundles[-1], root / "key")
        self._bundles = cycle(bundles)

    def write_archive(self, scope: str) -> None:
        """Write an encrypted archive. `scope` is the form's value: "all" for an export, or "backup"."""
        self._drive.erase_content()
        self._run_job("export", scope=scope)
        if not find_archives(self._drive.directory):
            raise EyepostError(f"The job with scope={scope!r} wrote no archive, so it cannot be timed.")

    def install_bundle(self) -> None:
        """Install a copy of the shipped bundle, and wait until the daemon grades with it."""
        self._drive.erase_content()
        bundle = next(self._bundles)
        (self._drive.directory / bundle.path.name).hardlink_to(bundle.path)
        self._run_job("device/bundle")
        _wait_until(lambda: self._client.get_json("status")["model"] == bundle.id, timeout_seconds=60)

    def _run_job(self, path: str, **fields: str) -> None:
        unmount_count = self._drive.count_unmounts()
        for attempt in range(1, _MAX_POST_ATTEMPTS + 1):
            try:
                self._client.post_form(path, usb_drive=self._drive.device, **fields)
                break
            except HTTPError:  # the previous job goes on for a moment after its unmount
                if attempt == _MAX_POST_ATTEMPTS:
                    raise
                time.sleep(0.2)
        _wait_until(lambda: self._drive.count_unmounts() > unmount_count, _TIMEOUT_SECONDS)


def _wait_until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise EyepostError(f"A job did not succeed within {timeout_seconds} s, so it cannot be timed.")
        time.sleep(0.1)
