"""MiniStack, corrected where it authorises differently from AWS. Runs in MiniStack's own venv.

Without the corrections, the template's least-privilege policies would not work here:

- a role is matched by its ARN with its path, and `iam:PermissionsBoundary` is set;
- `GetParameters` and `GetParametersByPath` are matched by name, not as `*`;
- `aws:PrincipalArn` is the role's ARN, not the session's;
- a token's `aud` may be a list of one, as Kubernetes' is.

It also puts function URLs on loopback, and tells at `/_busy` how much work is in flight.
"""

import json
import os
import re
import threading
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote_plus
from xml.sax.saxutils import unescape

from ministack import app
from ministack.core import iam_actions, iam_evaluator
from ministack.services import iam, lambda_svc, s3, sts
from ministack.services.cloudformation import provisioners

Patch = Callable[..., Any]


def replaces(module: Any, name: str) -> Callable[[Patch], None]:
    """Put a function in the place of `module.name`, which becomes its first argument."""
    original = getattr(module, name)
    return lambda patch: setattr(module, name, lambda *a, **k: patch(original, *a, **k))


def query(params: dict[str, Any], name: str) -> Any:
    return iam_actions._query_param(params, name)


@replaces(iam_actions, "extract_resource_arn")
def _resources(original: Patch, *request: Any) -> Any:
    service, _method, _path, headers, body, params, region, account = request
    if service == "iam" and (name := query(params, "RoleName")):
        creating = query(params, "Action") == "CreateRole"
        path = query(params, "Path") if creating else iam._roles.get(name, {}).get("Path")
        return f"arn:aws:iam::{account}:role{path or '/'}{name}"
    if service == "ssm" and "GetParameters" in headers.get("x-amz-target", ""):
        asked = json.loads(body)
        names = asked.get("Names") or [asked.get("Path", "")]
        return tuple(f"arn:aws:ssm:{region}:{account}:parameter/{n.lstrip('/')}" for n in names)
    return original(*request)


@replaces(iam_evaluator, "enforce")
def _enforce_each(original: Patch, *request: Any, **options: Any) -> Any:
    resources = options.get("resource_arn")
    if not isinstance(resources, tuple):
        return original(*request, **options)
    denials = (original(*request, **options | {"resource_arn": arn}) for arn in resources)
    return next(filter(None, denials), None)


@replaces(iam_actions, "request_tag_context")
def _boundary(original: Patch, service: str, action: str, body: bytes, params: Any) -> Any:
    context = original(service, action, body, params)
    if service == "iam":
        role = iam._roles.get(query(params, "RoleName"), {})
        sets_it = action in ("iam:CreateRole", "iam:PutRolePermissionsBoundary")
        arn = query(params, "PermissionsBoundary") if sets_it else role.get("PermissionsBoundary")
        context["iam:PermissionsBoundary"] = arn or None
    return context


@replaces(iam_evaluator, "_resolve_condition_key")
def _principal_arn(original: Patch, key: str, context: Any) -> Any:
    if key.lower() == "aws:principalarn" and ":assumed-role/" in context.principal_arn:
        return iam._roles.get(context.principal_arn.split("/")[1], {}).get("Arn")
    return original(key, context)


@replaces(sts, "_web_identity_principal")
def _audience(original: Patch, *request: Any) -> Any:
    provider, keys = original(*request)
    single = {key: v[0] for key, v in keys.items() if isinstance(v, list) and len(v) == 1}
    return provider, keys | single


@replaces(s3, "_list_object_versions")
def _encoded_versions(original: Patch, bucket: str, params: Any) -> Any:
    status, headers, body = original(bucket, params)
    if status != 200 or query(params, "encoding-type") != "url":
        return status, headers, body
    names = r"<(Key|KeyMarker|NextKeyMarker|Prefix|Delimiter)>([^<]*)"
    text = re.sub(names, lambda m: f"<{m[1]}>{quote_plus(unescape(m[2]), '/')}", body.decode())
    text = text.replace("</MaxKeys>", "</MaxKeys><EncodingType>url</EncodingType>")
    return status, headers, text.encode()


@replaces(provisioners, "_lambda_url_attributes")
def _function_url(original: Patch, config: dict[str, Any]) -> Any:
    url_id = lambda_svc._function_url_id(config["FunctionUrl"])
    url = f"{os.environ['AWS_ENDPOINT_URL']}/_aws/lambda-url/{url_id}/"
    return original(config) | {"FunctionUrl": url}


def busy() -> int:
    """Invocations, and the threads that carry events to them. Each starts before its cause ends."""
    carriers = ("_fire_s3_event", "invoke_async_with_retry")
    running = int(lambda_svc.executions_in_flight()[0])
    while True:
        threads = threading.enumerate()
        tasks = [task for thread in threads for task in getattr(thread, "_args", ())[:1]]
        names = [getattr(task, "__qualname__", "") for task in tasks]
        # A thread that ended during the count may have handed its work to a new one.
        if threads == threading.enumerate():
            return running + sum(name.startswith(carriers) for name in names)


def main() -> None:
    gateway = app.app

    async def serve(scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        if scope.get("path") == "/_busy":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": str(busy()).encode()})
        else:
            await gateway(scope, receive, send)

    app.app = serve
    app.main()


if __name__ == "__main__":
    main()
