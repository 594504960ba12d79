"""The account's Block Public Access, and S3 Control's view of it."""

from typing import Any

from ministack import app
from ministack.services import s3

from .patching import Patch, account, replaces

_SETTINGS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")


@replaces(s3, "_public_access_blocked")
def _the_stricter_wins(original: Patch, *setting: str) -> Any:
    return account["blocks_public_access"] or original(*setting)


@replaces(app, "_handle_s3_control_request")
async def _get_the_block(original: Patch, *request: Any) -> Any:
    path, method, _body, params, request_id, headers = request
    if (method, path) != ("GET", "/v20180820/configuration/publicAccessBlock"):
        return await original(*request)
    action = "s3:GetAccountPublicAccessBlock"
    denial = app._enforce_data_plane("s3", action, headers, params, request_id)
    if refusal := denial or s3.s3control_account_error(headers):
        return refusal
    if not account["blocks_public_access"]:
        message = "The public access block configuration was not found"
        return s3.s3control_error("NoSuchPublicAccessBlockConfiguration", message, 404)
    root, namespace = "PublicAccessBlockConfiguration", s3.S3CONTROL_NS
    settings = "".join(f"<{name}>true</{name}>" for name in _SETTINGS)
    body = f'<{root} xmlns="{namespace}">{settings}</{root}>'
    return 200, {"Content-Type": "application/xml"}, body.encode()
