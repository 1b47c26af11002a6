"""Paths, optional data sets and external programs that tests depend on."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
PHOTOS_DIRECTORY = Path(os.environ.get("EYEPOST_PHOTOS", REPOSITORY_ROOT.parent / "shared" / "data"))
# Once the directory exists or is named, a data set missing from it fails its tests.
requires_photos = pytest.mark.skipif(
    not (PHOTOS_DIRECTORY.is_dir() or "EYEPOST_PHOTOS" in os.environ),
    reason="set EYEPOST_PHOTOS to the public data sets",
)


def skip_or_fail(dependency_name):
    """Skip the test for a missing dependency, or fail it if EYEPOST_TEST_ALL is set."""
    (pytest.fail if os.environ.get("EYEPOST_TEST_ALL") else pytest.skip)(f"{dependency_name} is not installed")


def require_program(*names):
    """Return the path of the first of `names` that is on PATH."""
    return next(filter(None, map(shutil.which, names)), None) or skip_or_fail(names[0])
