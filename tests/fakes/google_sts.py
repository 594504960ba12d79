"""What Google's STS makes of a token, given a provider."""

from __future__ import annotations

import json
import ssl
import time

import jwt

from fakes import google_cel as cel
from fakes import oidc
from fakes.google_api import Json
from fakes.google_pools import pool_of
from fakes.server import Response

CLOUD_PLATFORM = "https://www.googleapis.com/auth/cloud-platform"
GRANT_TYPE = "urn:ietf:params:oauth:grant-type:token-exchange"
TOKEN_TYPE = "urn:ietf:params:oauth:token-type:"
_DAY = 24 * 3600


class ExchangeError(Exception):
    """STS answers in OAuth's form, and not in that of the other APIs."""

    def __init__(self, code: str, description: str) -> None:
        super().__init__(f"{code}: {description}")
        self.response = Response.of({"error": code, "error_description": description}, 400)


def provider_name(request: Json) -> str:
    """Checks the fields of an exchange, and returns the provider that it names."""
    if request.get("grantType") != GRANT_TYPE:
        raise ExchangeError("unsupported_grant_type", 'Invalid value for "grant_type".')
    audience = request.get("audience") or ""
    fields = {
        "requested_token_type": request.get("requestedTokenType") == f"{TOKEN_TYPE}access_token",
        "subject_token_type": request.get("subjectTokenType")
        in (f"{TOKEN_TYPE}jwt", f"{TOKEN_TYPE}id_token"),
        "subject_token": request.get("subjectToken"),
        "scope": request.get("scope"),
        "audience": audience.startswith("//iam.googleapis.com/") and "/providers/" in audience,
    }
    for name, is_valid in fields.items():
        if not is_valid:
            raise ExchangeError("invalid_request", f'Invalid value for "{name}".')
    return audience.removeprefix("//iam.googleapis.com/")


def members(provider: Json, token: str, context: ssl.SSLContext) -> frozenset[str]:
    """Every member of a policy that the token's bearer is."""
    claims = _verified(provider, token, context)
    mapped = _mapped(provider["attributeMapping"], claims)
    scopes: Json = {"assertion": claims, "google": {}, "attribute": {}}
    for key, value in mapped.items():
        scope, name = key.split(".")
        scopes[scope][name] = value
    if not cel.holds(provider.get("attributeCondition", "true"), **scopes):
        description = "The given credential is rejected by the attribute condition."
        raise ExchangeError("unauthorized_client", description)
    pool = f"iam.googleapis.com/{pool_of(provider['name'])}"
    found = {
        f"principal://{pool}/subject/{mapped.pop('google.subject')}",
        f"principalSet://{pool}/*",
    }
    for key, value in mapped.items():
        kind = "group" if key == "google.groups" else key
        values = value if isinstance(value, list) else [value]
        found |= {f"principalSet://{pool}/{kind}/{each}" for each in values}
    return frozenset(found)


def _mapped(mapping: dict[str, str], claims: Json) -> Json:
    try:
        mapped: Json = {key: cel.evaluate(each, assertion=claims) for key, each in mapping.items()}
    except cel.CelError as error:
        raise ExchangeError("invalid_request", f"Could not map an attribute: {error}") from None
    subject = mapped["google.subject"]
    if any(isinstance(value, bool) for value in mapped.values()) or not isinstance(subject, str):
        raise ExchangeError("invalid_request", "A mapped attribute must be of type STRING.")
    if not subject:
        raise ExchangeError("invalid_request", "Could not obtain a value for google.subject.")
    if len(subject.encode()) > 127:
        description = "The size of mapped attribute google.subject exceeds the 127 bytes limit."
        raise ExchangeError("invalid_request", description)
    if sum(len(key) + len("".join(value).encode()) for key, value in mapped.items()) > 8192:
        raise ExchangeError("invalid_request", "The mapped attributes exceed the 8KB limit.")
    return mapped


def _verified(provider: Json, token: str, context: ssl.SSLContext) -> Json:
    settings, name = provider.get("oidc", {}), f"//iam.googleapis.com/{provider['name']}"
    issuer, allowed = settings.get("issuerUri"), settings.get("allowedAudiences")
    try:
        header = jwt.get_unverified_header(token)
        stated = jwt.decode(token, options={"verify_signature": False})
        if header.get("alg") not in ("RS256", "ES256") or not header.get("kid"):
            raise jwt.PyJWTError("The ID Token needs a kid, and the algorithm RS256 or ES256.")
        if not issuer or stated.get("iss") != issuer:
            raise jwt.PyJWTError("The issuer in ID Token does not match the expected one.")
        audiences = stated["aud"] if isinstance(stated.get("aud"), list) else [stated.get("aud")]
        audience = next((a for a in allowed or (name, f"https:{name}") if a in audiences), None)
        if audience is None:
            raise jwt.PyJWTError("The audience in ID Token does not match the expected audience.")
        if not time.time() - _DAY <= stated.get("iat", 0) <= time.time() + 5:
            raise jwt.PyJWTError("The ID Token is stale to sign-in, or is not yet issued.")
        if "jwksJson" in settings:
            key = jwt.PyJWKSet.from_dict(json.loads(settings["jwksJson"]))[header["kid"]]
            return jwt.decode(token, key, [header["alg"]], {"require": ["exp"]}, audience=audience)
        if "discoveryUri" in settings:
            raise oidc.UntrustedError("The fake follows no discoveryUri.")
        return oidc.verify(token, issuer, audience, context)
    except (jwt.PyJWTError, KeyError) as error:
        raise ExchangeError("invalid_grant", str(error)) from None
    except oidc.UntrustedError as error:
        if isinstance(error.__cause__, jwt.PyJWTError) or "is not published" in str(error):
            raise ExchangeError(
                "invalid_grant", f"Unable to verify the ID Token: {error}"
            ) from None
        description = "Error connecting to the given credential's issuer."
        raise ExchangeError("invalid_grant", description) from None
