"""The resources and condition keys that AWS authorises a request by, and whose account it is."""

import json
import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from ministack.core import iam_actions, iam_evaluator
from ministack.core.responses import get_account_id
from ministack.services import cloudwatch_logs, iam, kms, tagging
from ministack.services.cloudformation import changesets, handlers, stacks

from .patching import Patch, query, replaces

_TAG_VARIABLE = re.compile(r"\$\{(aws:PrincipalTag/[^}]+)\}", re.IGNORECASE)
_DENY_ALL = {"Sid": "DenyAll", "Effect": "Deny", "Action": ["*"], "Resource": "*"}
iam._aws_managed_policies["arn:aws:iam::aws:policy/AWSDenyAll"] = iam._make_aws_managed_record(
    "AWSDenyAll", json.dumps({"Version": "2012-10-17", "Statement": [_DENY_ALL]})
)


@replaces(iam_actions, "extract_resource_arn")
def _resources(original: Patch, *request: Any) -> Any:
    """One ARN, or a tuple of those that must all be allowed."""
    service, _method, _path, headers, body, params, region, account = request
    operation = headers.get("x-amz-target", "").rpartition(".")[2]
    if service == "iam" and (name := query(params, "RoleName")):
        creating = query(params, "Action") == "CreateRole"
        path = query(params, "Path") if creating else iam._roles.get(name, {}).get("Path")
        return f"arn:aws:iam::{account}:role{path or '/'}{name}"
    if service == "ssm" and operation.startswith("GetParameter"):
        asked, prefix = json.loads(body), f"arn:aws:ssm:{region}:{account}:parameter/"
        names = asked.get("Names") or [asked.get("Path") or asked.get("Name", "")]
        # A version or a label after the colon is no part of the resource.
        return tuple(prefix + n.removeprefix(prefix).lstrip("/").partition(":")[0] for n in names)
    if service == "kms" and operation == "CreateAlias":
        asked = json.loads(body)
        key = kms._resolve_key(asked["TargetKeyId"])
        return (kms._alias_arn(asked["AliasName"]), *([key["Arn"]] if key else []))
    resource = original(*request)
    if service == "kms" and (key := kms._resolve_key(resource)):
        return key["Arn"]
    if service == "lambda" and (qualifier := query(params, "Qualifier")):
        return f"{resource.removesuffix(f':{qualifier}')}:{qualifier}"
    return resource


@replaces(iam_evaluator, "enforce")
def _enforce_each(original: Patch, *request: Any, **options: Any) -> Any:
    resources = options.get("resource_arn")
    if not isinstance(resources, tuple):
        return original(*request, **options)
    denials = (original(*request, **options | {"resource_arn": arn}) for arn in resources)
    return next(filter(None, denials), None)


@replaces(iam_actions, "access_denied_response")
def _name_each(original: Patch, *denial: Any, **options: Any) -> Any:
    if isinstance(options.get("resource_arn"), tuple):
        options["resource_arn"] = ", ".join(options["resource_arn"])
    return original(*denial, **options)


@replaces(kms, "key_policy_for_arn")
def _an_alias_has_no_policy(original: Patch, arn: str) -> Any:
    return None if ":alias/" in arn else original(arn)


@replaces(iam_actions, "request_tag_context")
def _request_keys(original: Patch, service: str, action: str, body: bytes, params: Any) -> Any:
    context = original(service, action, body, params)
    if service == "iam":
        role = iam._roles.get(query(params, "RoleName"), {})
        sets_it = action in ("iam:CreateRole", "iam:PutRolePermissionsBoundary")
        arn = query(params, "PermissionsBoundary") if sets_it else role.get("PermissionsBoundary")
        context["iam:PermissionsBoundary"] = arn or None
    if service == "kms":
        context |= kms_keys(action, json.loads(body or "{}"))
    if action == "route53:ChangeResourceRecordSets":
        context |= _record_keys(ElementTree.fromstring(body))
    return context


def kms_keys(action: str, request: dict[str, Any]) -> dict[str, Any]:
    pairs = request.get("EncryptionContext", {})
    keys = {f"kms:EncryptionContext:{name}": value for name, value in pairs.items()}
    keys |= {"kms:EncryptionContextKeys": list(pairs), "kms:CallerAccount": get_account_id()}
    if alias := re.search(r"alias/.*", request.get("KeyId", "")):
        keys["kms:RequestAlias"] = alias[0]
    if action == "kms:CreateKey":
        keys["kms:KeyUsage"] = request.get("KeyUsage", "ENCRYPT_DECRYPT")
    return keys


def _record_keys(batch: ElementTree.Element) -> dict[str, list[str]]:
    def each(path: str) -> list[str]:
        return [found.text or "" for found in batch.iterfind(path)]

    names = (name.lower().rstrip(".") for name in each(".//{*}ResourceRecordSet/{*}Name"))
    prefix = "route53:ChangeResourceRecordSets"
    return {
        f"{prefix}NormalizedRecordNames": [name.replace("*", r"\052") for name in names],
        f"{prefix}RecordTypes": each(".//{*}ResourceRecordSet/{*}Type"),
        f"{prefix}Actions": each(".//{*}Change/{*}Action"),
    }


@replaces(iam_evaluator, "_resolve_condition_key")
def _global_keys(original: Patch, key: str, context: Any) -> Any:
    if key.lower() == "aws:principalarn" and ":assumed-role/" in context.principal_arn:
        account, name = context.principal_arn.split(":")[4], context.principal_arn.split("/")[1]
        return (iam._roles.get_scoped(account, None, name) or {}).get("Arn")
    if key.lower().startswith("aws:resourcetag/"):
        return _tags(context.resource_arn).get(key.partition("/")[2])
    return original(key, context)


@replaces(iam_evaluator, "_first_match")
def _tags_as_variables(original: Patch, context: Any, statements: Any, effect: str) -> Any:
    def value(variable: re.Match[str]) -> str:
        # A resource that names a missing tag matches nothing.
        return str(context.principal_keys.get(variable[1].lower(), "\0"))

    def resolved(statement: Any) -> Any:
        if "${" not in "".join(statement.resources):
            return statement
        resources = [_TAG_VARIABLE.sub(value, each) for each in statement.resources]
        return replace(statement, resources=resources)

    return original(context, map(resolved, statements), effect)


def _tags(arn: str) -> dict[str, str]:
    if group := re.search(r":log-group:([^:]+)", arn):
        return dict(cloudwatch_logs._log_groups.get(group[1], {}).get("tags", {}))
    return tagging.resource_tags(arn) or {}


def _a_templates_conditions_know_the_account(original: Patch, template: Any, params: Any) -> Any:
    return original(template, params | {"AWS::AccountId": {"Value": get_account_id()}})


for _module in (changesets, handlers, stacks):
    replaces(_module, "_evaluate_conditions")(_a_templates_conditions_know_the_account)
