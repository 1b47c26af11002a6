"""Signing, installing and rolling back."""

import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyepost.bundle import signing
from eyepost.bundle.archive import DEFAULT_BUNDLE, MANIFEST, Bundle, BundleError, write_members
from eyepost.config import ModelConfig
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.inference.bundle_store import BundleStore
from support.bundles import make_bundle_variant
from support.cli import run_cli
from support.hardware import FakeUsbDrive
from support.images import make_jpeg
from support.polling import wait_until


@pytest.fixture
def key(tmp_path):
    BundleStore(tmp_path / "data").trust_key(signing.generate_key(tmp_path / "key"))
    return tmp_path / "key"


def rewrite_members(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    write_members(path, members | change(members))


def wait_for_model(appliance, name):
    return wait_until(lambda: appliance.get_status()["model"].startswith(name))


def test_shipped_bundle_meets_size_and_quantization_limits():
    manifest = json.loads(run_cli("bundle", "show", "--json").stdout)
    assert DEFAULT_BUNDLE.stat().st_size <= 40e6
    for target in ("cpu", "tensorrt"):
        metrics, reference = manifest["figures"][target], manifest["figures"]["float"]
        assert metrics["newly_referred"] + metrics["no_longer_referred"] <= 0.01 * metrics["photos"]
        assert reference["auc"] - metrics["auc"] <= 0.005


def test_daemon_install_and_rollback_switch_the_model(appliance, key, tmp_path):
    usb_drive = FakeUsbDrive(appliance.root)
    appliance.env = usb_drive.env
    shipped = appliance.start().get_status()["model"]
    assert "no previous" in run_cli("bundle", "rollback", "--data", appliance.data_directory, exit_code=1).stderr
    run_cli(
        "bundle",
        "install",
        make_bundle_variant(tmp_path / "a.eyepost", key, name="first"),
        "--data",
        appliance.data_directory,
    )
    wait_for_model(appliance, "first")
    make_bundle_variant(usb_drive.directory / "B.EYEPOST", key, name="second")
    appliance.post("device/bundle", usb_drive="/dev/stick1")
    wait_for_model(appliance, "second")
    wait_until(lambda: "safe to remove" in appliance.get("device?job=1").text)
    assert appliance.write_and_wait("1_L.jpg", make_jpeg())["model"].startswith("second")
    appliance.post("device/rollback")
    wait_for_model(appliance, "first")
    appliance.stop()
    for path in (appliance.data_directory / "bundles").glob("*.eyepost"):
        path.write_bytes(path.read_bytes()[:1000])
    status = appliance.start().get_status()
    assert (status["model"], status["alerts"]) == (shipped, ["bundle_fallback"])


def test_roll_back_second_call_does_not_reinstate_withdrawn_bundle(key, tmp_path):
    bundle_store = BundleStore(tmp_path / "data")
    for name in ("good", "withdrawn"):
        bundle_store.install_bundle(make_bundle_variant(tmp_path / f"{name}.eyepost", key, name=name))
    good_path = bundle_store.roll_back().path
    with pytest.raises(BundleError, match="no previous"):
        bundle_store.roll_back()
    assert Bundle(good_path).manifest.name == "good"
    assert bundle_store.list_candidates() == [good_path, DEFAULT_BUNDLE]  # nor is it a fallback


def test_get_worker_does_not_wait_after_install_and_drops_withdrawn_bundle_at_once(key, tmp_path):
    bundle_store = BundleStore(tmp_path / "data")
    with WorkerSupervisor(tmp_path / "data", ModelConfig("cpu", 1)) as supervisor:
        shipped_worker = supervisor.get_worker()
        installed = bundle_store.install_bundle(make_bundle_variant(tmp_path / "new.eyepost", key))
        assert supervisor.get_worker() is shipped_worker
        wait_until(lambda: supervisor.get_worker().info.model == installed.id)
        assert not shipped_worker.is_alive
        bundle_store.roll_back()
        assert supervisor.get_worker().bundle == DEFAULT_BUNDLE


def test_install_bundle_invalid_bundle_is_rejected_with_reason(key, tmp_path):
    bundle_store, path, shipped = BundleStore(tmp_path / "data"), tmp_path / "b.eyepost", Bundle()
    signing.generate_key(untrusted_key := tmp_path / "stranger")

    def assert_rejected(reason):
        with pytest.raises(BundleError, match=reason):
            bundle_store.install_bundle(path)
        assert bundle_store.list_candidates() == [DEFAULT_BUNDLE]
        assert {file.name for file in (tmp_path / "data").glob("bundles/*")} <= {"lock"}

    make_bundle_variant(path)
    assert_rejected("unsigned")
    make_bundle_variant(path, untrusted_key)
    assert_rejected("does not trust")
    make_bundle_variant(path, key, {"grader/cpu.onnx": b"not a graph"})
    assert_rejected("cannot load")
    make_bundle_variant(path, key, {"gate/selftest.npz": shipped.read_member("grader/selftest.npz")})
    assert_rejected("does not run")
    for change, reason in (
        (lambda members: {MANIFEST: members[MANIFEST].replace(b'"other"', b'"forged"')}, "changed after it was signed"),
        (lambda members: {MANIFEST: members[MANIFEST].replace(b'"format": 2', b'"format": 3, "more": 1')}, "too new"),
        (lambda members: {"gate/cpu.onnx": members["gate/cpu.onnx"][:-1]}, "does not match its hash"),
        (lambda members: {"../../outside": b"x"}, "does not list"),
    ):
        rewrite_members(make_bundle_variant(path, key), change)
        assert_rejected(reason)
    path.write_bytes(make_bundle_variant(path, key).read_bytes()[:-500])
    assert_rejected("damaged")
    assert not list(tmp_path.parent.glob("outside"))


def test_bundle_commands_existing_or_private_key_is_rejected(tmp_path):
    run_cli("bundle", "keygen", tmp_path / "key")
    assert not (tmp_path / "key").stat().st_mode & 0o077
    assert "never overwritten" in run_cli("bundle", "keygen", tmp_path / "key", exit_code=1).stderr
    assert (
        "not an Ed25519 public key"
        in run_cli("bundle", "trust", tmp_path / "key", "--data", tmp_path / "d", exit_code=1).stderr
    )


json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.sampled_from(["format", "name", "networks", "thresholds", "hashes", "extra"]), json_values)
def test_bundle_arbitrary_manifest_loads_or_raises_bundle_error(tmp_path, field, value):
    manifest = json.loads(Bundle().manifest_bytes) | {field: value}
    write_members(path := tmp_path / "b", {MANIFEST: json.dumps(manifest).encode()})
    try:
        assert {"gate", "grader"} <= set(Bundle(path).manifest.networks)
    except BundleError as error:
        assert str(error).startswith("b is ")
