"""Asking `mint` for a token, as a workload does."""

import requests

from harness.stack import Stack


def exchange(stack: Stack, issuer: str, token: str, **form: str | None) -> requests.Response:
    """POST an RFC 8693 request. A field given as None is left out."""
    standard = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "subject_token": token,
    }
    url = f"{stack.outputs['MintUrl']}{issuer}/token"
    return stack.cloud.http.post(url, data=standard | form, timeout=60)


def mint(stack: Stack, issuer: str, token: str, **form: str | None) -> str:
    reply = exchange(stack, issuer, token, **form)
    if not reply.ok:
        raise AssertionError(f"{reply.text}\n" + "\n".join(stack.log_lines("mint")[-5:]))
    return str(reply.json()["access_token"])
