"""S3's listings, and what CloudFormation makes and refuses."""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus
from xml.sax.saxutils import unescape

from ministack.services import lambda_svc, s3
from ministack.services.cloudformation import _stacks, custom_resource, provisioners

from .patching import Patch, account, query, replaces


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


@replaces(custom_resource, "_gateway_url")
def _response_url_is_https(_original: Patch) -> str:
    return os.environ["AWS_ENDPOINT_URL"]


def handles(resource_type: str, step: str) -> Callable[[Patch], None]:
    """As `replaces`, for one step of a resource type's provisioner."""
    steps = provisioners._RESOURCE_HANDLERS[resource_type]
    original = steps[step]
    return lambda patch: steps.update({step: lambda *a, **k: patch(original, *a, **k)})


@handles("AWS::CloudFormation::Stack", "delete")
def _nested_retention(original: Patch, stack_id: str, *a: Any, **k: Any) -> Any:
    if child := _stacks.get(provisioners._nested_stack_lookup_name(stack_id)):
        for name, resource in child["_template"]["Resources"].items():
            if resource.get("DeletionPolicy") in provisioners._RETAINING_POLICIES:
                child["_resources"].pop(name, None)
    return original(stack_id, *a, **k)


@handles("AWS::S3::Bucket", "create")
def _guardrail(original: Patch, logical_id: str, properties: Any, stack: str) -> Any:
    if "PublicAccessBlockConfiguration" in properties and not account["may_set_public_access"]:
        raise ValueError("s3:PutBucketPublicAccessBlock is denied by a service control policy")
    return original(logical_id, properties, stack)


@handles("AWS::S3::BucketPolicy", "create")
def _one_policy(original: Patch, logical_id: str, properties: Any, stack: str) -> Any:
    if properties["Bucket"] in s3._bucket_policies:
        raise ValueError(f"The bucket policy already exists on bucket {properties['Bucket']}.")
    return original(logical_id, properties, stack)


@handles("AWS::Lambda::Function", "create")
def _new_function(original: Patch, logical_id: str, properties: Any, stack: str) -> Any:
    made = original(logical_id, properties, stack)
    _reserve(made[0], {}, properties)
    return made


@handles("AWS::Lambda::Function", "update")
def _changed_function(original: Patch, name: str, old: Any, new: Any, *a: Any, **k: Any) -> Any:
    made = original(name, old, new, *a, **k)
    _reserve(made[0], old, new)
    return made


def _reserve(function: str, old: dict[str, Any], new: dict[str, Any]) -> None:
    field = "ReservedConcurrentExecutions"
    if field in new:
        status, _, body = lambda_svc._put_function_concurrency(function, {field: int(new[field])})
        if status != 200:
            raise ValueError(body)
    elif field in old:
        lambda_svc._delete_function_concurrency(function)
