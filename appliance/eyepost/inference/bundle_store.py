"""The installed bundles: the current one, the previous one, and the keys whose signatures are trusted."""

import shutil
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from filelock import FileLock

from eyepost import atomic_io, limits
from eyepost.bundle import signing
from eyepost.bundle.archive import DEFAULT_BUNDLE, SUFFIX, Bundle, BundleError
from eyepost.inference.worker import Worker, WorkerError

_SHIPPED = "shipped"


class SlotState(msgspec.Struct, frozen=True):
    format: int = 1
    current: str = _SHIPPED
    previous: str | None = None


class BundleStore:
    def __init__(self, data_directory: Path) -> None:
        self._directory = data_directory / "bundles"
        self._keys_directory = data_directory / "trusted-keys"
        self._state_path = self._directory / "choice.json"

    def read_slot_state(self) -> SlotState:
        """Return the stored state, or the default one. Raises `BundleError` if its file is damaged."""
        try:
            return msgspec.json.decode(self._state_path.read_bytes(), type=SlotState)
        except FileNotFoundError:
            return SlotState()
        except msgspec.DecodeError as error:
            raise BundleError("The record of installed bundles is damaged. Install the bundle again.") from error

    def get_slot_path(self, slot: str) -> Path:
        """Return the bundle file for `slot`: a manifest digest, or "shipped"."""
        return DEFAULT_BUNDLE if slot == _SHIPPED else self._directory / f"{Path(slot).name}{SUFFIX}"

    def list_candidates(self) -> list[Path]:
        """Return the current bundle's path, then those to fall back on."""
        state = self.read_slot_state()
        return [self.get_slot_path(slot) for slot in dict.fromkeys((state.current, state.previous, _SHIPPED)) if slot]

    def trust_key(self, public_key_path: Path) -> str:
        """Add a public key to the trusted ones, and return its fingerprint."""
        name = signing.compute_fingerprint(signing.read_public_key(public_key_path))
        atomic_io.write_atomic(self._keys_directory / f"{name}.pub", public_key_path.read_bytes())
        return name

    def list_trusted_keys(self) -> list[Ed25519PublicKey]:
        """Load every trusted public key."""
        return [signing.read_public_key(path) for path in sorted(self._keys_directory.glob("*.pub"))]

    def install_bundle(self, source: Path) -> Bundle:
        """Stage a copy of `source`, verify and self-test it, then activate it with one atomic rename."""
        signing.verify_signature(Bundle(source), self.list_trusted_keys())
        if source.stat().st_size > limits.MAX_BUNDLE_BYTES:
            raise BundleError(f"{source.name} is over the size limit for a bundle.")
        with self._make_lock():
            staged_path = self._directory / source.with_suffix(".staged").name
            try:
                with source.open("rb") as original, atomic_io.open_atomic(staged_path) as copy:
                    shutil.copyfileobj(original, copy)
                bundle = Bundle(staged_path)
                signing.verify_signature(
                    bundle, self.list_trusted_keys()
                )  # a USB drive may return other bytes when reread
                bundle.read_members()
                _run_self_test(staged_path)
                atomic_io.rename_durably(staged_path, self.get_slot_path(bundle.digest))
            finally:
                staged_path.unlink(missing_ok=True)
            try:
                current = self.read_slot_state().current
            except BundleError:
                current = _SHIPPED
            if bundle.digest != current:
                self._write_slot_state(SlotState(current=bundle.digest, previous=current))
            return Bundle(self.get_slot_path(bundle.digest))

    def roll_back(self) -> Bundle:
        """Activate the previous bundle and delete the withdrawn one, so that a second call cannot reinstate it."""
        with self._make_lock():
            state = self.read_slot_state()
            if state.previous is None:
                raise BundleError("There is no previous bundle to roll back to.")
            _run_self_test(self.get_slot_path(state.previous))
            self._write_slot_state(SlotState(current=state.previous))
            return Bundle(self.get_slot_path(state.previous))

    def _make_lock(self) -> FileLock:
        atomic_io.make_directory(self._directory)
        return FileLock(self._directory / "lock")

    def _write_slot_state(self, state: SlotState) -> None:
        atomic_io.write_atomic(self._state_path, msgspec.json.encode(state))
        for path in self._directory.iterdir():
            if path.suffix in (SUFFIX, ".staged", atomic_io.PARTIAL_SUFFIX) and path.stem not in (
                state.current,
                state.previous,
            ):
                path.unlink()


def _run_self_test(path: Path) -> None:
    """Load and self-test in another process, where a bad graph can neither hang nor crash the caller."""
    try:
        Worker(path, "cpu").close()
    except WorkerError as error:
        raise BundleError(f"The bundle does not run on this device: {error}") from error
