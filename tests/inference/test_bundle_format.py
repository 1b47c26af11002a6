"""Every bundle format loads and verifies. The manifests in `tests/fixtures/` are frozen."""

import json

import pytest

from eyepost.bundle import signing
from eyepost.bundle.archive import MANIFEST, Bundle, write_bundle, write_members
from support.environment import REPOSITORY_ROOT


def load_fixture_bundle(directory, format_version):
    manifest_bytes = (REPOSITORY_ROOT / "tests" / "fixtures" / f"bundle-manifest-{format_version}.json").read_bytes()
    write_members(directory / "fixture.eyepost", {MANIFEST: manifest_bytes})
    return Bundle(directory / "fixture.eyepost")


@pytest.mark.parametrize(
    ("format_version", "expected"), [(1, (None, None, None, None)), (2, pytest.approx((0.25, 0.1, 0.9, 0.1)))]
)
def test_bundle_frozen_manifest_loads_with_expected_thresholds(tmp_path, format_version, expected):
    manifest = load_fixture_bundle(tmp_path, format_version).manifest
    thresholds = manifest.thresholds
    assert manifest.format == format_version
    assert (thresholds.confident, thresholds.combined, thresholds.other_disease, thresholds.prevalence) == expected


def test_signing_format_1_bundle_verifies_and_keeps_its_id(tmp_path):
    stored = json.loads(load_fixture_bundle(tmp_path, 1).manifest_bytes)
    write_members(path := tmp_path / "old.eyepost", {MANIFEST: json.dumps(stored | {"hashes": {}}).encode()})
    public_key_path, unsigned = signing.generate_key(tmp_path / "key"), Bundle(path)
    signing.sign_bundle(unsigned, tmp_path / "key")
    signing.verify_signature(signed := Bundle(path), [signing.read_public_key(public_key_path)])
    assert (signed.id, signed.manifest.format) == (unsigned.id, 1)


def test_write_bundle_format_1_manifest_is_written_as_format_2(tmp_path):
    old_manifest = load_fixture_bundle(tmp_path, 1).manifest
    new_manifest = write_bundle(tmp_path / "new.eyepost", old_manifest, {}).manifest
    assert (new_manifest.format, new_manifest.thresholds) == (2, old_manifest.thresholds)
