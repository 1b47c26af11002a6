"""`install.sh --root` with no network, the units, and the pinned dependencies."""

import json
import re
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.environment import REPOSITORY_ROOT, require_program, skip_or_fail

INSTALL_COMMAND = ("env", f"PYTHON={sys.executable}", "PYTHONPATH=", "bash", REPOSITORY_ROOT / "systemd" / "install.sh")
PINNED_VERSIONS = dict(
    re.findall(r"^([\w-]+)==(\S+)", (REPOSITORY_ROOT / "systemd/constraints.txt").read_text(), re.MULTILINE)
)


@pytest.fixture
def root(tmp_path):
    """A file system with two releases, a site's settings, and exfat-fuse."""
    root = tmp_path / "root"
    for directory in ("opt/eyepost/release-older", "opt/eyepost/release-previous", "etc/eyepost", "sbin"):
        (root / directory).mkdir(parents=True)
    (root / "opt/eyepost/current").symlink_to("release-previous")
    (root / "etc/eyepost/eyepost.toml").write_text("# edited")
    (root / "sbin/mount.exfat-fuse").touch(0o755)
    return root


def list_releases(root):
    return {path.name for path in root.glob("opt/eyepost/release-*")}


def test_install_upgrade_from_wheelhouse_activates_pinned_release(namespace, root):
    if not (wheelhouse := REPOSITORY_ROOT / ".wheelhouse").is_dir():
        skip_or_fail(".wheelhouse (from systemd/install.sh --make-wheelhouse)")
    namespace.run(*INSTALL_COMMAND, "--root", root, "--wheelhouse", wheelhouse)
    release = (root / "opt/eyepost/current").resolve()
    assert list_releases(root) == {"release-previous", release.name}
    assert (root / "etc/eyepost/eyepost.toml").read_text() == "# edited"
    assert (root / "sbin/mount.exfat").resolve() == root / "sbin/mount.exfat-fuse"
    program = re.search(r"ExecStart=/(\S+)", (root / "etc/systemd/system/eyepost.service").read_text())[1]
    assert "passes its self-test" in namespace.run("env", "PYTHONPATH=", root / program, "doctor")
    packages = json.loads(namespace.run("env", "PYTHONPATH=", release / "bin/pip", "list", "--format=json"))
    versions = {canonicalize_name(package["name"]): package["version"] for package in packages}
    assert {name for name, version in versions.items() if PINNED_VERSIONS.get(name) != version} == {"eyepost", "pip"}


def test_install_incomplete_wheelhouse_keeps_current_release(namespace, root, tmp_path):
    (empty_wheelhouse := tmp_path / "wheelhouse").mkdir()
    namespace.run(*INSTALL_COMMAND, "--root", root, "--wheelhouse", empty_wheelhouse, exit_code=1)
    assert (root / "opt/eyepost/current").resolve().name == "release-previous"
    assert list_releases(root) == {"release-older", "release-previous"}


def test_constraints_pin_every_device_dependency():
    for requirement in map(Requirement, requires("eyepost")):
        if requirement.marker is None or requirement.marker.evaluate({"extra": "jetson"}):
            assert PINNED_VERSIONS[canonicalize_name(requirement.name)] in requirement.specifier


def test_service_unit_allows_devices_and_home():
    command = [require_program("systemd-analyze"), "security", "--offline=true", "--json=short"]
    findings = json.loads(subprocess.check_output([*command, REPOSITORY_ROOT / "systemd/eyepost.service"]))
    descriptions = {finding["name"]: finding["description"] for finding in findings}
    assert descriptions["DeviceAllow="] == "Service has no device ACL"
    assert descriptions["PrivateDevices="] == "Service potentially has access to hardware devices"
    assert descriptions["ProtectHome="] == "Service has read-only access to home directories"
