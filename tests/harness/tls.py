"""A throwaway certificate authority for servers on loopback."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from harness.tokens import Key

KEY_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)


class Authority:
    """A root at `path`, and one server certificate for 127.0.0.1 and localhost."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / "ca.pem"
        self.cert_path = directory / "server.pem"
        self.key_path = directory / "server.key"

        root, server = Key.ec(), Key.ec()
        signs_certificates = x509.KeyUsage(**{use: use == "key_cert_sign" for use in KEY_USES})
        self.pem = _certificate(root, root, x509.BasicConstraints(True, 0), signs_certificates)
        hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
        serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        self.path.write_text(self.pem)
        self.cert_path.write_text(
            _certificate(server, root, x509.SubjectAlternativeName(hosts), serves)
        )
        self.key_path.write_bytes(server.private_pem)

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert_path, self.key_path)
        return context

    def client_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self.pem)


def _certificate(subject: Key, issuer: Key, *extensions: x509.ExtensionType) -> str:
    now = datetime.now(UTC)
    public, issuer_public = subject.private.public_key(), issuer.private.public_key()
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN=keywell test {subject.kid[:8]}"))
        .issuer_name(x509.Name.from_rfc4514_string(f"CN=keywell test {issuer.kid[:8]}"))
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=30))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_public), False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer.private, hashes.SHA256()).public_bytes(Encoding.PEM).decode()
