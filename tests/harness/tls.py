"""A throwaway certificate authority for servers on loopback."""

import copy
import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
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
LOOPBACK = x509.SubjectAlternativeName(
    [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
)


class Authority:
    """A root at `path`, and one server certificate for 127.0.0.1 and localhost."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / "ca.pem"
        self.cert_path = directory / "server.pem"
        self.key_path = directory / "server.key"

        self._root, server = Key.ec(), Key.ec()
        signs_certificates = x509.KeyUsage(**{use: use == "key_cert_sign" for use in KEY_USES})
        self.pem = self.issue(self._root, x509.BasicConstraints(True, 0), signs_certificates)
        serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        self.path.write_text(self.pem)
        self.cert_path.write_text(self.issue(server, LOOPBACK, serves))
        self.key_path.write_bytes(server.private_pem)

    def issue(self, key: Key, *extensions: x509.ExtensionType, expired: bool = False) -> str:
        return certificate(key, self._root, extensions, expired)

    def issue_to_client(self, key: Key, name: str, version: int = 3) -> str:
        """With no extensions. Version 1 is what `openssl x509 -req` wrote before OpenSSL 3.2."""
        builder = _builder(key, x509.Name.from_rfc4514_string(name), self._root)
        made = builder.sign(self._root.private, hashes.SHA256())
        if version == 3:
            return made.public_bytes(Encoding.PEM).decode()
        assert isinstance(self._root.private, ec.EllipticCurvePrivateKey)
        fields = _der(0x30, made.tbs_certificate_bytes.partition(bytes.fromhex("a003020102"))[2])
        signature = self._root.private.sign(fields, ec.ECDSA(hashes.SHA256()))
        ecdsa_with_sha256 = bytes.fromhex("300a06082a8648ce3d040302")
        whole = _der(0x30, fields + ecdsa_with_sha256 + _der(0x03, b"\0" + signature))
        return ssl.DER_cert_to_PEM_cert(whole)

    def serving(self, directory: Path, chain: str, key: Key) -> Self:
        """A copy whose servers present these certificates."""
        directory.mkdir(parents=True, exist_ok=True)
        other = copy.copy(self)
        other.cert_path, other.key_path = directory / "server.pem", directory / "server.key"
        other.cert_path.write_text(chain)
        other.key_path.write_bytes(key.private_pem)
        return other

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert_path, self.key_path)
        return context

    def client_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self.pem)


def named(host: str) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName([x509.DNSName(host)])


def self_signed(key: Key, hosts: x509.SubjectAlternativeName, expired: bool = False) -> str:
    """A server's certificate as `openssl req -x509` makes it, which marks it as a CA's."""
    return certificate(key, key, (hosts, x509.BasicConstraints(True, None)), expired)


def certificate(
    subject: Key, issuer: Key, extensions: tuple[x509.ExtensionType, ...], expired: bool
) -> str:
    public, issuer_public = subject.private.public_key(), issuer.private.public_key()
    builder = (
        _builder(subject, _name(subject), issuer, expired)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_public), False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer.private, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def _builder(
    subject: Key, name: x509.Name, issuer: Key, expired: bool = False
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=60 if expired else 0, hours=1)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(_name(issuer))
        .public_key(subject.private.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + timedelta(days=30))
    )


def _name(key: Key) -> x509.Name:
    return x509.Name.from_rfc4514_string(f"CN=keywell test {key.kid[:8]}")


def _der(tag: int, content: bytes) -> bytes:
    size = len(content).to_bytes((len(content).bit_length() + 7) // 8)
    return bytes([tag] if len(content) < 0x80 else [tag, 0x80 + len(size)]) + size + content
