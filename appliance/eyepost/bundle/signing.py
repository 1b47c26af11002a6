"""Ed25519 signatures. The manifest holds every member's hash, so signing it signs the whole bundle."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from eyepost import atomic_io
from eyepost.bundle.archive import MANIFEST, SIGNATURE, Bundle, BundleError, write_members
from eyepost.errors import EyepostError

_DOMAIN_SEPARATOR = b"eyepost bundle\0"


class _Signature(msgspec.Struct):
    key: str
    signature: bytes


def generate_key(private_key_path: Path) -> Path:
    """Write a new private key, and its public key beside it. Returns the public key's path."""
    public_key_path = private_key_path.with_name(private_key_path.name + ".pub")
    if private_key_path.exists() or public_key_path.exists():
        raise EyepostError(f"{private_key_path} or {public_key_path.name} exists already; a key is never overwritten.")
    key = Ed25519PrivateKey.generate()
    pem = serialization.Encoding.PEM
    atomic_io.write_atomic(
        private_key_path, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()), 0o600
    )
    atomic_io.write_atomic(
        public_key_path, key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    return public_key_path


def read_public_key(path: Path) -> Ed25519PublicKey:
    """Load an Ed25519 public key from the PEM file `path`."""
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise EyepostError(f"{path} is not an Ed25519 public key in PEM form.")
    return key


def compute_fingerprint(key: Ed25519PublicKey) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `key`."""
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]


def sign_bundle(bundle: Bundle, private_key_path: Path) -> str:
    """Sign `bundle` in place, and return the key's fingerprint."""
    try:
        key = serialization.load_pem_private_key(private_key_path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise EyepostError(f"{private_key_path} is not an unencrypted Ed25519 private key in PEM form.")
    signature = _Signature(compute_fingerprint(key.public_key()), key.sign(_DOMAIN_SEPARATOR + bundle.manifest_bytes))
    write_members(
        bundle.path,
        {MANIFEST: bundle.manifest_bytes, **bundle.read_members(), SIGNATURE: msgspec.json.encode(signature)},
    )
    return signature.key


def get_signer(bundle: Bundle) -> str | None:
    """Return the unverified key fingerprint in `bundle`, or None if it is unsigned."""
    return _parse_signature(bundle).key if bundle.signature else None


def verify_signature(bundle: Bundle, trusted_keys: Sequence[Ed25519PublicKey]) -> None:
    """Raise `BundleError` unless one of `trusted_keys` signed the manifest of `bundle`."""
    signature = _parse_signature(bundle)
    key = next((key for key in trusted_keys if compute_fingerprint(key) == signature.key), None)
    if key is None:
        raise BundleError(
            f"The bundle is signed with the key {signature.key[:16]!r}, which this device does not trust."
        )
    try:
        key.verify(signature.signature, _DOMAIN_SEPARATOR + bundle.manifest_bytes)
    except InvalidSignature:
        raise BundleError("The bundle was changed after it was signed.") from None


def _parse_signature(bundle: Bundle) -> _Signature:
    if bundle.signature is None:
        raise BundleError("The bundle is unsigned.")
    try:
        return msgspec.json.decode(bundle.signature, type=_Signature)
    except msgspec.DecodeError as error:
        raise BundleError("The bundle's signature is damaged.") from error
