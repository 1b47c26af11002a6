"""The self-signed TLS certificate, used when `web.certificate` is not set."""

import ipaddress
import socket
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from eyepost import config
from eyepost.store import secrets


def get_or_create_certificate(data_directory: Path, web_config: config.WebConfig) -> Path:
    """Return the path of the PEM file with certificate and key. Its validity is fixed, as the clock may be wrong."""
    if not secrets.read_secret(data_directory, "tls.pem"):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Eyepost")])
        names = dict.fromkeys((web_config.host, "localhost", "127.0.0.1", socket.gethostname(), *web_config.names))
        certificate = (
            x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(2099, 1, 1, tzinfo=UTC))
            .add_extension(x509.SubjectAlternativeName(list(map(_make_general_name, names))), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        secrets.write_secret(data_directory, "tls.pem", (certificate.public_bytes(pem) + private_key_pem).decode())
    return secrets.get_secret_path(data_directory, "tls.pem")


def _make_general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name.encode("idna").decode())
