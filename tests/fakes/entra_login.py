"""Entra's token endpoint, for the client credentials grant."""

from __future__ import annotations

import ssl
import time
from datetime import UTC, datetime

import jwt

from fakes import oidc
from fakes.entra_tenant import Credential, Json, Parent, Tenant, guid
from fakes.server import Response

JWT_BEARER = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"


class LoginError(Exception):
    def __init__(self, code: int, text: str, error: str = "invalid_client") -> None:
        super().__init__(f"AADSTS{code}: {text}")
        self.code, self.error = code, error

    @property
    def response(self) -> Response:
        """No two are alike."""
        trace, correlation = guid(), guid()
        now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%SZ")
        suffix = f"Trace ID: {trace} Correlation ID: {correlation} Timestamp: {now}"
        body = {
            "error": self.error,
            "error_description": f"{self} {suffix}",
            "error_codes": [self.code],
            "timestamp": now,
            "trace_id": trace,
            "correlation_id": correlation,
        }
        return Response.of(body, 401 if self.error == "invalid_client" else 400)


def discovery(origin: str, tenant: Tenant) -> Json:
    base = f"{origin}/{tenant.id}"
    return {
        "issuer": f"{base}/v2.0",
        "authorization_endpoint": f"{base}/oauth2/v2.0/authorize",
        "token_endpoint": f"{base}/oauth2/v2.0/token",
    }


def authenticate(tenant: Tenant, form: dict[str, str], context: ssl.SSLContext) -> Parent:
    """The client that the form proves itself to be."""
    for name in ("grant_type", "client_id", "scope"):
        if not form.get(name):
            text = f"The request body must contain the following parameter: '{name}'."
            raise LoginError(900144, text, "invalid_request")
    if form["grant_type"] != "client_credentials":
        raise LoginError(70003, "The grant type is not supported.", "unsupported_grant_type")
    client_id = form["client_id"]
    client = tenant.find(client_id)
    if client is None or client.client_id != client_id.lower():
        text = f"Application with identifier '{client_id}' was not found in the directory."
        raise LoginError(700016, text, "unauthorized_client")
    if "client_secret" in form:
        if form["client_secret"] != client.secret:
            raise LoginError(7000215, "Invalid client secret provided.")
    elif form.get("client_assertion") and form.get("client_assertion_type") == JWT_BEARER:
        _check_assertion(client, form["client_assertion"], context)
    else:
        raise LoginError(7000216, "'client_assertion' or 'client_secret' is required.")
    if client.principal_id is None:
        raise LoginError(7000229, f"The client {client_id} is missing a service principal.")
    return client


def _check_assertion(client: Parent, token: str, context: ssl.SSLContext) -> None:
    try:
        algorithm = jwt.get_unverified_header(token).get("alg")
        claims = jwt.decode(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        raise LoginError(50027, "JWT token is invalid or malformed.", "invalid_request") from None
    credential = _match(client, claims)
    if not claims.get("nbf", 0) - 5 <= time.time() <= claims.get("exp", 0) + 5:
        raise LoginError(700024, "Client assertion is not within its valid time range.")
    invalid = "Client assertion contains an invalid signature."
    if algorithm != "RS256":
        raise LoginError(700027, f"{invalid} [Reason - The algorithm is not supported.]")
    try:
        oidc.verify(token, credential.issuer, credential.audiences[0], context)
    except oidc.UntrustedError as reason:
        if isinstance(reason.__cause__, jwt.PyJWTError) or "is not published" in str(reason):
            raise LoginError(700027, f"{invalid} [Reason - {reason}]") from None
        raise LoginError(50166, "Request to External OIDC endpoint failed.") from None


def _match(client: Parent, claims: Json) -> Credential:
    issuer, subject, audience = claims.get("iss"), str(claims.get("sub")), claims.get("aud")
    audiences = audience if isinstance(audience, list) else [audience]
    none = "No matching federated identity record found for presented assertion"
    found = list(client.credentials.values())
    if not found:
        text = f"The client '{client.client_id}' has no configured federated identity credentials."
        raise LoginError(70025, text)
    if not (found := [each for each in found if each.issuer == issuer]):
        raise LoginError(700211, f"{none} issuer '{issuer}'.")
    if not (found := [each for each in found if each.subject.lower() == subject.lower()]):
        raise LoginError(700213, f"{none} subject '{subject}'.")
    if not (found := [each for each in found if each.subject == subject]):
        raise LoginError(7002138, f"{none} subject '{subject}'. It matches if case is ignored.")
    if found[0].audiences[0] not in audiences:
        raise LoginError(700212, f"{none} audience '{audiences[0]}'.")
    if time.monotonic() < found[0].works_from:
        raise LoginError(70021, f"{none}.", "invalid_request")
    return found[0]
