"""Signing keys and tokens, as a cluster makes them."""

import hashlib
import json
import time
from dataclasses import dataclass
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from jwt.utils import base64url_encode

CURVES = {"ES256": ec.SECP256R1(), "ES384": ec.SECP384R1(), "ES512": ec.SECP521R1()}


@dataclass(frozen=True)
class Key:
    private: rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey
    alg: str

    @staticmethod
    def rsa(bits: int = 2048) -> "Key":
        return Key(rsa.generate_private_key(65537, bits), "RS256")

    @staticmethod
    def ec(alg: str = "ES256") -> "Key":
        return Key(ec.generate_private_key(CURVES[alg]), alg)

    @property
    def kid(self) -> str:
        """Kubernetes' key ID, which is also keywell's fingerprint."""
        return base64url_encode(hashlib.sha256(self._public(Encoding.DER)).digest()).decode()

    @property
    def jwk(self) -> dict[str, Any]:
        numbers = jwt.get_algorithm_by_name(self.alg).to_jwk(self.private.public_key(), True)
        numbers.pop("key_ops", None)
        return {**numbers, "kid": self.kid, "use": "sig", "alg": self.alg}

    @property
    def private_jwk(self) -> dict[str, Any]:
        return jwt.get_algorithm_by_name(self.alg).to_jwk(self.private, True) | self.jwk

    @property
    def jwks(self) -> bytes:
        return jwks(self)

    @property
    def public_pem(self) -> bytes:
        return self._public(Encoding.PEM)

    @property
    def private_pem(self) -> bytes:
        return self.private.private_bytes(
            Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()
        )

    def sign(self, claims: dict[str, Any], **headers: Any) -> str:
        """Sign exactly these claims."""
        return jwt.encode(claims, self.private, self.alg, {"kid": self.kid, **headers})

    def token(
        self, issuer: str, service_account: str, audience: str, lifetime: int = 600, **claims: Any
    ) -> str:
        """A token of the service account `namespace/name`."""
        namespace, name = service_account.split("/")
        now = int(time.time())
        standard = {
            "iss": issuer,
            "sub": f"system:serviceaccount:{namespace}:{name}",
            "aud": [audience],
            "iat": now,
            "nbf": now,
            "exp": now + lifetime,
            "kubernetes.io": {"namespace": namespace, "serviceaccount": {"name": name}},
        }
        return self.sign(standard | claims)

    def _public(self, encoding: Encoding) -> bytes:
        return self.private.public_key().public_bytes(encoding, PublicFormat.SubjectPublicKeyInfo)


def jwks(*keys: Key) -> bytes:
    return json.dumps({"keys": [key.jwk for key in keys]}).encode()
