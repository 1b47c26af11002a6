"""The device's secrets, each a file that only the service's user can read."""

from pathlib import Path
from typing import Literal

from eyepost import atomic_io
from eyepost.store.database import make_data_directory

SecretName = Literal["page-passphrase-hash", "export-passphrase", "session-key", "tls.pem"]


def get_secret_path(data_directory: Path, name: SecretName) -> Path:
    return data_directory / "secrets" / name


def read_secret(data_directory: Path, name: SecretName) -> str | None:
    """Return the secret, or None if it is not set."""
    return path.read_text("utf-8") if (path := get_secret_path(data_directory, name)).exists() else None


def write_secret(data_directory: Path, name: SecretName, secret: str) -> str:
    """Store `secret` atomically with mode 600, and return it."""
    make_data_directory(data_directory)
    atomic_io.write_atomic(get_secret_path(data_directory, name), secret.encode(), 0o600)
    return secret
