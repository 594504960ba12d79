"""SSM uses a customer's KMS key as its caller, so the key policy, IAM and the boundary all count.

The account's root is exempt, as it is from every policy here: tests look at secrets with it.

The copy that stands in during a move is backdated, so that a sweep need not wait out the move,
unless the parameter has the tag `real-time`.
"""

import json
from typing import Any

from ministack.core import iam_evaluator
from ministack.core.responses import error_response_json, get_region
from ministack.core.router import extract_access_key_id
from ministack.services import kms, ssm

from .authorization import kms_keys
from .patching import Patch, replaces

DEFAULT_KEY = "alias/aws/ssm"


@replaces(ssm, "handle_request")
async def _through_kms(original: Patch, *request: Any) -> Any:
    _method, _path, headers, body, params = request
    asked, caller = json.loads(body or "{}"), extract_access_key_id(headers, params)
    if headers.get("x-amz-target", "").endswith(".PutParameter"):
        key_id = asked.get("KeyId") or DEFAULT_KEY
        action = "kms:GenerateDataKey" if asked.get("Tier") == "Advanced" else "kms:Encrypt"
        if key_id != DEFAULT_KEY and (refusal := _refusal(caller, action, key_id, asked["Name"])):
            return refusal
        reply = await original(*request)
        if reply[0] != 200:
            return reply
        version = ssm._parameter_history[asked["Name"]][-1]
        if key_id != DEFAULT_KEY:
            # An alias may be moved later. The version stays under this key.
            version["Key"] = kms._resolve_key(key_id)["Arn"]
        tags = [tag["Key"] for tag in asked.get("Tags", [])]
        if asked["Name"].endswith(".moving") and "real-time" not in tags:
            version["LastModifiedDate"] -= 60
        return reply

    reply = await original(*request)
    if reply[0] != 200 or not asked.get("WithDecryption"):
        return reply
    answer = json.loads(reply[2])
    for found in answer["Parameters"] if "Parameters" in answer else [answer["Parameter"]]:
        key = ssm._parameter_history[found["Name"]][found["Version"] - 1].get("Key")
        if key and (refusal := _refusal(caller, "kms:Decrypt", key, found["Name"])):
            return refusal
    return reply


def _refusal(caller: str, action: str, key_id: str, parameter: str) -> Any:
    key = kms._resolve_key(key_id)
    if not key or key["KeyState"] != "Enabled" or key["KeySpec"] != "SYMMETRIC_DEFAULT":
        return error_response_json("InvalidKeyId", f"{key_id} cannot be used", 400)
    request = {"KeyId": key_id, "EncryptionContext": {"PARAMETER_ARN": ssm._param_arn(parameter)}}
    keys = kms_keys(action, request) | {"kms:ViaService": f"ssm.{get_region()}.amazonaws.com"}
    denial = iam_evaluator.enforce(
        caller, action, "kms", get_region(), resource_arn=key["Arn"], service_context=keys
    )
    if not denial:
        return None
    message = f"User: {denial.principal_arn} is not authorized to perform: {action}"
    return error_response_json("AccessDeniedException", f"{message} on resource: {key['Arn']}", 400)
