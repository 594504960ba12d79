"""IAM Roles Anywhere: its two resource types, and CreateSession.

Most messages are not AWS's own, so no client may rely on their words.
"""

import base64
import json
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from ministack.core import iam_evaluator
from ministack.core.responses import get_account_id, get_region, set_request_account_id
from ministack.services import iam, sts
from ministack.services.cloudformation import provisioners

Json = dict[str, Any]
Extension = TypeVar("Extension", bound=x509.ExtensionType)

_SKEW = timedelta(minutes=5)
_DURATIONS = range(900, 43_201)
_AUTHORIZATION = re.compile(
    r"(?P<algorithm>AWS4-X509-(?:RSA|ECDSA)-SHA256) "
    r"Credential=(?P<serial>[^/]+)/(?P<scope>[^,]+), ?"
    r"SignedHeaders=(?P<names>[^,]+), ?Signature=(?P<signature>(?:[0-9a-f]{2})+)"
)
_MUST_BE_SIGNED = {"content-type", "host", "x-amz-date", "x-amz-x509", "x-amz-x509-chain"}
_SOURCE_IDENTITY = re.compile(r"[\w+=,.@-]{2,256}", re.ASCII)
_TAG_VALUE = re.compile(r"[\w .:/=+@-]{0,256}")
_STATUSES = {"Validation": 400, "AccessDenied": 403, "ResourceNotFound": 404}

# The properties of each anchor and profile, by ARN.
_deployed: dict[str, Json] = {}


def _provision(name: str, kind: str, check: Callable[[Json], None]) -> None:
    def arn(identifier: str) -> str:
        return f"arn:aws:rolesanywhere:{get_region()}:{get_account_id()}:{kind}/{identifier}"

    def put(identifier: str, properties: Json) -> tuple[str, Json]:
        if not re.fullmatch(r"[ \w-]{1,255}", properties["Name"], re.ASCII):
            raise ValueError(f"{properties['Name']} is not a valid name")
        check(properties)
        _deployed[arn(identifier)] = properties
        return identifier, {f"{name}Id": identifier, f"{name}Arn": arn(identifier)}

    provisioners._RESOURCE_HANDLERS[f"AWS::RolesAnywhere::{name}"] = {
        "create": lambda _logical_id, properties, _stack: put(str(uuid.uuid4()), properties),
        "update": lambda identifier, _old, new, _stack: put(identifier, new),
        "delete": lambda identifier, _properties: _deployed.pop(arn(identifier), None),
    }


def _check_anchor(anchor: Json) -> None:
    for certificate in _bundle(anchor):
        if not _is_authority(certificate):
            raise ValueError("Incorrect basic constraints for CA certificate")
        if not _is_strong(certificate):
            raise ValueError("The CA certificate's signing algorithm is weaker than SHA-256")


def _check_profile(profile: Json) -> None:
    if int(profile.get("DurationSeconds", 3600)) not in _DURATIONS:
        raise ValueError("DurationSeconds must be from 900 to 43200")


_provision("TrustAnchor", "trust-anchor", _check_anchor)
_provision("Profile", "profile", _check_profile)


@dataclass
class Request:
    """A POST to /sessions. Header names are lower case."""

    query: str
    headers: dict[str, str]
    body: bytes


class _RefusedError(Exception):
    def __init__(self, message: str, kind: str = "AccessDenied") -> None:
        super().__init__(message)
        self.kind = kind


def create_session(request: Request) -> tuple[int, dict[str, str], bytes]:
    headers = {"content-type": "application/json"}
    try:
        return 201, headers, json.dumps(_session(request)).encode()
    except _RefusedError as refusal:
        headers["x-amzn-errortype"] = f"{refusal.kind}Exception"
        return _STATUSES[refusal.kind], headers, json.dumps({"message": str(refusal)}).encode()


def _session(request: Request) -> Json:
    leaf, chain = _certificates(request)
    asked = _arguments(request)
    anchor_arn, role_arn = asked["trustAnchorArn"], asked["roleArn"]
    region, account = anchor_arn.split(":")[3:5]
    _verify_signature(request, leaf, region)
    set_request_account_id(account)
    anchor, profile = _enabled(anchor_arn, "Trust anchor"), _enabled(asked["profileArn"], "Profile")
    _verify_leaf(leaf)
    _verify_chain(leaf, chain, _bundle(anchor))

    role = iam._roles.get(role_arn.rpartition("/")[2], {})
    if role_arn not in profile["RoleArns"] or role.get("Arn") != role_arn:
        raise _RefusedError(f"The profile does not list the role {role_arn}")
    duration = min(asked["durationSeconds"], int(profile.get("DurationSeconds", 3600)))
    if duration > role["MaxSessionDuration"]:
        raise _RefusedError("The duration exceeds the role's MaxSessionDuration", "Validation")
    tags = _tags("x509Subject", leaf.subject) | _tags("x509Issuer", leaf.issuer)
    identity = _source_identity(leaf)
    if not _trusts(role, anchor_arn, identity, tags):
        raise _RefusedError(f"Unable to assume role for {role_arn}.")
    return {
        "credentialSet": [_issue(role, leaf, tags, duration) | {"sourceIdentity": identity}],
        "subjectArn": f"arn:aws:rolesanywhere:{region}:{account}:subject/{uuid.uuid4()}",
    }


def _certificates(request: Request) -> tuple[x509.Certificate, list[x509.Certificate]]:
    chain = filter(None, request.headers.get("x-amz-x509-chain", "").split(","))
    try:
        leaf, *others = (
            x509.load_der_x509_certificate(base64.b64decode(each, validate=True))
            for each in (request.headers.get("x-amz-x509", ""), *chain)
        )
    except ValueError:
        raise _RefusedError("A certificate is not DER in base64") from None
    return leaf, others


def _arguments(request: Request) -> Json:
    try:
        asked: Json = {"durationSeconds": 43_200, **json.loads(request.body or "{}")}
    except (TypeError, ValueError):
        raise _RefusedError("The body is not a JSON object", "Validation") from None
    asked |= {name: value for name, value in parse_qsl(request.query) if name.endswith("Arn")}
    for name, pattern in {
        "trustAnchorArn": r"rolesanywhere:[a-z0-9-]+:\d{12}:trust-anchor",
        "profileArn": r"rolesanywhere:[a-z0-9-]+:\d{12}:profile",
        "roleArn": r"iam::\d{12}:role",
    }.items():
        if not re.fullmatch(rf"arn:aws:{pattern}/.+", str(asked.get(name))):
            raise _RefusedError(f"{name} is missing or malformed", "Validation")
    if asked["profileArn"].split(":")[3:5] != asked["trustAnchorArn"].split(":")[3:5]:
        raise _RefusedError("The profile is not in the anchor's account and Region", "Validation")
    if asked["durationSeconds"] not in _DURATIONS:
        raise _RefusedError("durationSeconds must be from 900 to 43200", "Validation")
    return asked


def _verify_signature(request: Request, leaf: x509.Certificate, region: str) -> None:
    headers = request.headers
    if not (signed := _AUTHORIZATION.fullmatch(headers.get("authorization", ""))):
        raise _RefusedError("The Authorization header is malformed")
    if not re.fullmatch(r"\d{8}T\d{6}Z", date := headers.get("x-amz-date", "")):
        raise _RefusedError("X-Amz-Date is missing or malformed")
    now = datetime.now(UTC)
    if not f"{now - _SKEW:%Y%m%dT%H%M%SZ}" <= date <= f"{now + _SKEW:%Y%m%dT%H%M%SZ}":
        raise _RefusedError(f"Signature expired: {date} is over 5 minutes from now")
    if signed["scope"] != (scope := f"{date[:8]}/{region}/rolesanywhere/aws4_request"):
        raise _RefusedError(f"The credential's scope should be {scope}")
    if signed["serial"] != str(leaf.serial_number):
        raise _RefusedError("The credential is not the certificate's serial number in decimal")
    names = sorted(signed["names"].split(";"))
    if not _MUST_BE_SIGNED & set(headers) <= set(names) <= set(headers):
        raise _RefusedError("SignedHeaders lacks a header, or names one that was not sent")

    pairs = parse_qsl(request.query, keep_blank_values=True)
    encoded = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in pairs)
    canonical = (
        "POST",
        "/sessions",
        "&".join(f"{name}={value}" for name, value in encoded),
        "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names),
        ";".join(names),
        sha256(request.body).hexdigest(),
    )
    digest = sha256("\n".join(canonical).encode()).hexdigest()
    text = "\n".join((signed["algorithm"], date, scope, digest)).encode()
    key, signature = leaf.public_key(), bytes.fromhex(signed["signature"])
    try:
        if isinstance(key, rsa.RSAPublicKey) and "-RSA-" in signed["algorithm"]:
            key.verify(signature, text, padding.PKCS1v15(), hashes.SHA256())
        elif isinstance(key, ec.EllipticCurvePublicKey) and "-ECDSA-" in signed["algorithm"]:
            key.verify(signature, text, ec.ECDSA(hashes.SHA256()))
        else:
            raise _RefusedError("The algorithm does not suit the certificate's key")
    except InvalidSignature:
        raise _RefusedError("Invalid signature") from None


def _enabled(arn: str, what: str) -> Json:
    if arn not in _deployed:
        raise _RefusedError(f"{what} not found", "ResourceNotFound")
    if not provisioners._cfn_bool(_deployed[arn].get("Enabled")):
        raise _RefusedError(f"{what} is disabled")
    return _deployed[arn]


def _verify_leaf(leaf: x509.Certificate) -> None:
    constraints, usage = _extension(leaf, x509.BasicConstraints), _extension(leaf, x509.KeyUsage)
    rules = {
        "is not version 3": leaf.version == x509.Version.v3,
        "is a CA's": not (constraints and constraints.ca),
        "may not make digital signatures": usage and usage.digital_signature,
        "has no subject": len(leaf.subject),
        "is signed with less than SHA-256": _is_strong(leaf),
        "has expired, or is not valid yet": _is_current(leaf),
    }
    if broken := next((rule for rule, holds in rules.items() if not holds), None):
        raise _RefusedError(f"Untrusted certificate. Insufficient certificate: it {broken}")


def _verify_chain(
    leaf: x509.Certificate, chain: list[x509.Certificate], anchors: list[x509.Certificate]
) -> None:
    reached: x509.Certificate | None = leaf
    for _ in range(len(chain) + 1):
        reached = next((it for it in anchors + chain if reached and _issued(it, reached)), None)
        if reached in anchors:
            return
    raise _RefusedError("Untrusted signing certificate")


def _issued(issuer: x509.Certificate, subject: x509.Certificate) -> bool:
    try:
        subject.verify_directly_issued_by(issuer)
    except (InvalidSignature, TypeError, ValueError):
        return False
    return _is_authority(issuer) and _is_strong(issuer) and _is_current(issuer)


def _bundle(anchor: Json) -> list[x509.Certificate]:
    pem = anchor["Source"]["SourceData"]["X509CertificateData"]
    return x509.load_pem_x509_certificates(pem.encode())


def _extension(certificate: x509.Certificate, kind: type[Extension]) -> Extension | None:
    return next((it.value for it in certificate.extensions if isinstance(it.value, kind)), None)


def _is_authority(certificate: x509.Certificate) -> bool:
    constraints = _extension(certificate, x509.BasicConstraints)
    usage = _extension(certificate, x509.KeyUsage)
    return bool(constraints and constraints.ca and usage and usage.key_cert_sign)


def _is_strong(certificate: x509.Certificate) -> bool:
    digest = certificate.signature_hash_algorithm
    return digest is not None and digest.digest_size >= hashes.SHA256.digest_size


def _is_current(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc


def _attributes(name: x509.Name) -> dict[str, str]:
    """An attribute that is repeated has its values joined by slashes."""
    values: dict[str, list[str]] = {}
    for attribute in name:
        values.setdefault(attribute.rfc4514_attribute_name, []).append(str(attribute.value))
    return {key: "/".join(each) for key, each in values.items()}


def _tags(prefix: str, name: x509.Name) -> dict[str, str]:
    """A value that no tag can hold is left out."""
    return {f"{prefix}/{k}": v for k, v in _attributes(name).items() if _TAG_VALUE.fullmatch(v)}


def _source_identity(leaf: x509.Certificate) -> str:
    if (name := _attributes(leaf.subject).get("CN")) is None:
        return f"ID={_hex_serial(leaf)}"
    identity = f"CN={name}" if len(name) <= 61 else name
    if not _SOURCE_IDENTITY.fullmatch(identity):
        raise _RefusedError(f"{identity} cannot be a source identity", "Validation")
    return identity


def _hex_serial(leaf: x509.Certificate) -> str:
    return leaf.serial_number.to_bytes((leaf.serial_number.bit_length() + 7) // 8).hex()


def _trusts(role: Json, anchor_arn: str, identity: str, tags: dict[str, str]) -> bool:
    service, (region, account) = "rolesanywhere.amazonaws.com", anchor_arn.split(":")[3:5]
    keys = {f"aws:principaltag/{key.lower()}": value for key, value in tags.items()}
    keys |= {"aws:sourcearn": anchor_arn, "aws:sourceaccount": account}

    def allows(action: str) -> bool:
        context = iam_evaluator.EvalContext(service, "Service", account, action, "*", region)
        context.service_context = keys | {"sts:sourceidentity": identity}
        # `evaluate_trust_policy` cannot tell one service from another.
        trust = role["AssumeRolePolicyDocument"]
        verdict = iam_evaluator.evaluate_resource_policy(trust, context, service)
        return bool(verdict.decision == "Allow")

    return all(map(allows, ("sts:AssumeRole", "sts:TagSession", "sts:SetSourceIdentity")))


def _issue(role: Json, leaf: x509.Certificate, tags: dict[str, str], duration: int) -> Json:
    account, name, expires = get_account_id(), _hex_serial(leaf), int(time.time()) + duration
    access_key = sts._gen_session_access_key()
    session = {
        "Arn": f"arn:aws:sts::{account}:assumed-role/{role['RoleName']}/{name}",
        "UserId": f"{role['RoleId']}:{name}",
        "SecretAccessKey": sts._gen_secret(),
        "SessionToken": sts._gen_session_token(),
        "Expiration": expires,
        "AccountId": account,
        "PrincipalType": "AssumedRole",
        "SessionTags": [{"Key": key, "Value": value} for key, value in tags.items()],
    }
    sts.register_session(access_key, session)
    return {
        "assumedRoleUser": {"arn": session["Arn"], "assumedRoleId": session["UserId"]},
        "credentials": {
            "accessKeyId": access_key,
            "secretAccessKey": session["SecretAccessKey"],
            "sessionToken": session["SessionToken"],
            "expiration": f"{datetime.fromtimestamp(expires, UTC):%Y-%m-%dT%H:%M:%SZ}",
        },
        "packedPolicySize": 0,
        "roleArn": role["Arn"],
    }
