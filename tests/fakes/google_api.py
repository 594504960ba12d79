"""What Google's APIs have in common, with routes and schemas from their discovery documents."""

from __future__ import annotations

import base64
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

from fakes.server import Request, Response

Json = dict[str, Any]

SERVICES = ("iam", "sts", "iamcredentials", "cloudresourcemanager", "serviceusage")
# Google may return fewer than were asked for.
PAGE = 3

_HTTP = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "UNIMPLEMENTED": 501,
}
_TYPES = {"string": str, "boolean": bool, "integer": int, "array": list, "object": dict}
_QUERY_VALUES = {"boolean": "(?i:true|false)", "integer": r"\d+"}


class ApiError(Exception):
    """A refusal, by the name of its google.rpc code."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message

    @property
    def response(self) -> Response:
        code = _HTTP[self.status]
        error = {"code": code, "message": self.message, "status": self.status}
        return Response.of({"error": error}, code)


def require(holds: object, message: str) -> None:
    if not holds:
        raise ApiError("INVALID_ARGUMENT", message)


@dataclass
class Call:
    """A request that fits its method's schema. `ids` are the variables of its path."""

    method: str
    ids: tuple[str, ...]
    query: dict[str, str]
    body: Json

    def page(self, field: str, items: list[Json]) -> Json:
        names = [item["name"] for item in items]
        tokens = {base64.b64encode(f"??>{name}".encode()).decode(): name for name in names}
        token = self.query.get("pageToken")
        require(not token or token in tokens, "Invalid page token.")
        start = names.index(tokens[token]) if token else 0
        end = start + min(int(self.query.get("pageSize", 0)) or PAGE, PAGE)
        return {field: items[start:end], "nextPageToken": "".join(list(tokens)[end : end + 1])}


def parse(request: Request) -> Call:
    """Paths start with the service's name, since all of them share one port."""
    service, _, path = request.path.removeprefix("/").partition("/")
    for pattern, method in _routes(service) if service in SERVICES else []:
        if method["httpMethod"] == request.method and (found := pattern.fullmatch(path)):
            _check_query(service, method, request.query)
            body = _body(service, method, request)
            return Call(method["id"], found.groups(), request.query, body)
    raise ApiError("NOT_FOUND", f"No method is at {request.method} {request.path}.")


def without_defaults(value: Any) -> Any:
    """Proto3's JSON leaves out what is false or empty."""
    if isinstance(value, dict):
        return {key: without_defaults(each) for key, each in value.items() if each}
    return [without_defaults(each) for each in value] if isinstance(value, list) else value


def _body(service: str, method: Json, request: Request) -> Json:
    if "request" not in method:
        require(request.body in (b"", b"{}"), "This method takes no body.")
        return {}
    if service == "sts" and request.form:
        body = {_camel(name): value for name, value in request.form.items()}
    else:
        is_json = request.headers.get("content-type", "").startswith("application/json")
        require(is_json or not request.body, "The content type must be application/json.")
        try:
            body = json.loads(request.body or "{}")
        except ValueError:
            raise ApiError("INVALID_ARGUMENT", "Invalid JSON payload received.") from None
    if method["id"].endswith(".workloadIdentityPools.create"):
        # Google's own gcloud sends this, though the document lacks it.
        body.pop("enableMeshCaCompatibility", None)
    _check(service, method["request"], body, "body")
    return body


def _check(service: str, schema: Json, value: Any, path: str) -> None:
    schema = _resolved(service, schema)
    kind = schema["type"]
    require(type(value) is _TYPES[kind], f"Invalid value at '{path}': expected {kind}.")
    require(value in schema.get("enum", [value]), f"Invalid value at '{path}': {value}.")
    for each in value if kind == "array" else []:
        _check(service, schema["items"], each, f"{path}[]")
    for name, each in value.items() if kind == "object" else []:
        field = schema.get("additionalProperties") or _field(schema, name, path)
        if each is not None or "additionalProperties" in schema:
            _check(service, field, each, f"{path}.{name}")


def _check_query(service: str, method: Json, query: dict[str, str]) -> None:
    own = {k: v for k, v in method.get("parameters", {}).items() if v["location"] == "query"}
    known = _document(service)["parameters"] | own
    for name, value in query.items():
        require(name in known, f'Unknown name "{name}": Cannot bind query parameter.')
        pattern = _QUERY_VALUES.get(known[name]["type"], ".*")
        require(re.fullmatch(pattern, value), f"Invalid value at '{name}': {value}.")
    for path in query["updateMask"].split(",") if "updateMask" in query else []:
        schema = method["request"]
        for name in path.split("."):
            schema = _field(_resolved(service, schema), name, "updateMask")


def _field(schema: Json, name: str, path: str) -> Json:
    field: Json = schema.get("properties", {}).get(name, {})
    require(field, f"Unknown name \"{name}\" at '{path}': Cannot find field.")
    # Google ignores these in a body, but to send one is a mistake.
    require(not field.get("readOnly"), f"\"{name}\" at '{path}' is output only.")
    return field


def _resolved(service: str, schema: Json) -> Json:
    return dict(_document(service)["schemas"][schema["$ref"]]) if "$ref" in schema else schema


def _camel(name: str) -> str:
    return re.sub(r"_(.)", lambda found: found[1].upper(), name)


@functools.cache
def _document(service: str) -> Json:
    folder = resources.files("googleapiclient") / "discovery_cache" / "documents"
    return dict(json.loads((folder / f"{service}.v1.json").read_bytes()))


@functools.cache
def _routes(service: str) -> list[tuple[re.Pattern[str], Json]]:
    def methods(resource: Json) -> Iterator[Json]:
        yield from resource.get("methods", {}).values()
        for each in resource.get("resources", {}).values():
            yield from methods(each)

    return [
        (re.compile(re.sub(r"\{\w+\}", "([^/:]+)", method["flatPath"])), method)
        for method in methods(_document(service))
    ]
