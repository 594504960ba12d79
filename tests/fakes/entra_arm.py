"""Azure Resource Manager: managed identities, their credentials, and role assignments."""

from __future__ import annotations

import math
import re
import time
from fnmatch import fnmatchcase

from fakes.entra_tenant import (
    CREDENTIAL_CONTRIBUTOR,
    IDENTITY_TYPE,
    ApiError,
    Assignment,
    Caller,
    Credential,
    InvalidError,
    Json,
    Parent,
    body_of,
    page,
)
from fakes.server import Request, Response

CONCURRENT = "ConcurrentFederatedIdentityCredentialsWritesForSingleManagedIdentity"

_CREDENTIAL_TYPE = f"{IDENTITY_TYPE}/federatedIdentityCredentials"
_ROLES = {
    "Owner": ("8e3af657-a8ff-443c-a75c-2fe8c4bcb635", ["*"]),
    "Reader": ("acdd72a7-3385-48ef-bd42-f606fba81ae7", ["*/read"]),
    CREDENTIAL_CONTRIBUTOR: (
        "7e559ce2-48d7-4b27-9128-fa1b247f1308",
        [f"{_CREDENTIAL_TYPE}/{verb}" for verb in ("read", "write", "delete")],
    ),
}
_VERBS = {"GET": "read", "PUT": "write", "DELETE": "delete"}
_IDENTITY_VERSIONS = ("2023-01-31", "2024-11-30")
_AUTHORIZATION_VERSIONS = ("2022-04-01", "2022-05-01-preview")
_RESOURCES_VERSIONS = ("2020-01-01", "2021-01-01", "2021-04-01", "2022-09-01", "2022-12-01")
_IDENTITY = re.compile(
    rf"(/subscriptions/[^/]+/resourceGroups/[^/]+/providers/{IDENTITY_TYPE}/[^/]+)"
    r"(/federatedIdentityCredentials(?:/([^/]+))?)?",
    re.IGNORECASE,
)
_AUTHORIZATION = re.compile(
    r"(.+)/providers/Microsoft\.Authorization/(roleDefinitions|roleAssignments)(?:/([^/]+))?",
    re.IGNORECASE,
)


class Arm:
    """Serves one request."""

    def __init__(self, caller: Caller, request: Request) -> None:
        self._caller, self._tenant, self._request = caller, caller.tenant, request
        # Microsoft's clients put a slash before a scope, which has its own.
        self._path = "/" + request.path.lstrip("/")

    def serve(self) -> Response:
        method, path = self._request.method, self._path.lower()
        subscription = f"/subscriptions/{self._tenant.subscription}"
        if (method, path) == ("GET", "/subscriptions"):
            return self._subscriptions()
        if not _is_under(path, subscription):
            raise ApiError(404, "SubscriptionNotFound", "The subscription could not be found.")
        if (method, path) == ("GET", f"{subscription}/resources"):
            return self._resources()
        if method in _VERBS and (route := _AUTHORIZATION.fullmatch(self._path)):
            return self._authorization(*route.groups())
        if method in _VERBS and (route := _IDENTITY.fullmatch(self._path)):
            self._require_version(_IDENTITY_VERSIONS)
            return self._credentials(route[1], route[3]) if route[2] else self._identity(route[1])
        raise ApiError(404, "InvalidResourceType", "The resource type could not be found.")

    def _subscriptions(self) -> Response:
        self._require_version(_RESOURCES_VERSIONS)
        found = {
            "id": f"/subscriptions/{self._tenant.subscription}",
            "subscriptionId": self._tenant.subscription,
            "tenantId": self._tenant.id,
            "displayName": "Main",
            "state": "Enabled",
        }
        return page(self._request, [found] if self._held() else [], "nextLink")

    def _resources(self) -> Response:
        self._require_version(_RESOURCES_VERSIONS)
        wanted = re.fullmatch(
            r"(?:resourceType eq '(.+)')?", self._request.query.get("$filter", "")
        )
        if wanted is None:
            raise ApiError(400, "InvalidFilterInQueryString", "Invalid $filter.")
        found = [
            _resource(parent)
            for parent in self._tenant.parents
            if parent.resource_id and self._may(f"{IDENTITY_TYPE}/read", parent.resource_id)
        ]
        is_wanted = (wanted[1] or IDENTITY_TYPE).lower() == IDENTITY_TYPE.lower()
        return page(self._request, found if is_wanted else [], "nextLink")

    def _identity(self, scope: str) -> Response:
        self._require(IDENTITY_TYPE, scope)
        parent = self._parent(scope, "ResourceNotFound")
        if self._request.method != "GET":
            raise ApiError(405, "MethodNotAllowed", "The fake only reads identities.")
        self._pace(parent, "get")
        ids = {"clientId": parent.client_id, "principalId": parent.principal_id}
        return Response.of(_resource(parent) | {"properties": ids | {"tenantId": self._tenant.id}})

    def _credentials(self, scope: str, name: str | None) -> Response:
        self._require(_CREDENTIAL_TYPE, scope)
        parent = self._parent(scope, "ParentResourceNotFound")
        match self._request.method, name:
            case "GET", None:
                # Azure's pages are larger, so only the first counts.
                if "$skiptoken" not in self._request.query:
                    self._pace(parent, "list")
                found = [_credential(parent, each) for each in parent.credentials.values()]
                return page(self._request, found, "nextLink")
            case "GET", str(name):
                self._pace(parent, "get")
                if name.lower() not in parent.credentials:
                    raise ApiError(404, "NotFound", f"The credential '{name}' was not found.")
                return Response.of(_credential(parent, parent.credentials[name.lower()]))
            case "PUT", str(name):
                return self._put(parent, name)
            case "DELETE", str(name):
                self._begin_write(parent)
                return Response(200 if parent.credentials.pop(name.lower(), None) else 204)
        raise ApiError(405, "MethodNotAllowed", "The method is not allowed on a collection.")

    def _put(self, parent: Parent, name: str) -> Response:
        body, fields = body_of(self._request), dict.fromkeys(("issuer", "subject", "audiences"))
        properties = body.get("properties") or {}
        if unknown := (body.keys() - {"properties"}) | (properties.keys() - fields.keys()):
            raise ApiError(400, "InvalidRequestContent", f"Could not find member '{min(unknown)}'.")
        self._begin_write(parent)
        status = 200 if name.lower() in parent.credentials else 201
        try:
            stored = self._tenant.put(parent, name, **fields | properties)
        except InvalidError as reason:
            raise ApiError(400, "BadRequest", str(reason)) from None
        return Response.of(_credential(parent, stored), status)

    def _authorization(self, scope: str, kind: str, name: str | None) -> Response:
        self._require_version(_AUTHORIZATION_VERSIONS)
        self._require(f"Microsoft.Authorization/{kind}", scope)
        if _IDENTITY.fullmatch(scope):
            self._parent(scope, "ResourceNotFound")
        asked = self._request.query.get("$filter")
        match self._request.method, kind.lower(), name:
            case "GET", "roledefinitions", None:
                roles = [role for role in _ROLES if asked in (None, f"roleName eq '{role}'")]
                return page(self._request, [self._definition(role) for role in roles], "nextLink")
            case "GET", "roleassignments", None:
                above = [each for each in self._tenant.assignments if _is_under(scope, each.scope)]
                return page(self._request, [self._assignment(each) for each in above], "nextLink")
            case "PUT", "roleassignments", str(name):
                return self._assign(scope, name, body_of(self._request).get("properties", {}))
        raise ApiError(405, "MethodNotAllowed", "The fake does not serve this.")

    def _assign(self, scope: str, name: str, properties: Json) -> Response:
        principal, definition = properties.get("principalId"), properties.get("roleDefinitionId")
        roles = [role for role, (key, _) in _ROLES.items() if str(definition).endswith(f"/{key}")]
        if not roles:
            raise ApiError(400, "RoleDefinitionDoesNotExist", "The role does not exist.")
        if not principal or principal not in {each.principal_id for each in self._tenant.parents}:
            raise ApiError(400, "PrincipalNotFound", f"Principal {principal} does not exist.")
        here = [each for each in self._tenant.assignments if each.scope.lower() == scope.lower()]
        if any((each.principal_id, each.role) == (principal, roles[0]) for each in here):
            raise ApiError(409, "RoleAssignmentExists", "The role assignment already exists.")
        self._tenant.assignments.append(Assignment(principal, roles[0], scope, name))
        return Response.of(self._assignment(self._tenant.assignments[-1]), 201)

    def _definition(self, role: str) -> Json:
        key, actions = _ROLES[role]
        provider = f"/subscriptions/{self._tenant.subscription}/providers/Microsoft.Authorization"
        properties = {"roleName": role, "permissions": [{"actions": actions}]}
        return {"id": f"{provider}/roleDefinitions/{key}", "name": key, "properties": properties}

    def _assignment(self, assignment: Assignment) -> Json:
        scope, name = assignment.scope, assignment.name
        return {
            "id": f"{scope}/providers/Microsoft.Authorization/roleAssignments/{name}",
            "name": name,
            "properties": {
                "principalId": assignment.principal_id,
                "principalType": "ServicePrincipal",
                "roleDefinitionId": self._definition(assignment.role)["id"],
                "scope": scope,
            },
        }

    def _held(self) -> list[Assignment]:
        principal = self._caller.client.principal_id
        return [each for each in self._tenant.assignments if each.principal_id == principal]

    def _may(self, action: str, scope: str) -> bool:
        roles = [each.role for each in self._held() if _is_under(scope, each.scope)]
        return any(fnmatchcase(action, allowed) for role in roles for allowed in _ROLES[role][1])

    def _require(self, kind: str, scope: str) -> None:
        """Comes before the look-up, so a refusal does not say whether the resource exists."""
        action, client = f"{kind}/{_VERBS[self._request.method]}", self._caller.client
        if not self._may(action, scope):
            message = (
                f"The client '{client.client_id}' with object id '{client.principal_id}' does not "
                f"have authorization to perform action '{action}' over scope '{self._path}' or "
                "the scope is invalid. If access was recently granted, please refresh your "
                "credentials."
            )
            raise ApiError(403, "AuthorizationFailed", message)

    def _require_version(self, known: tuple[str, ...]) -> None:
        version = self._request.query.get("api-version")
        if not version:
            raise ApiError(400, "MissingApiVersionParameter", "The api-version is required.")
        if version not in known:
            raise ApiError(400, "InvalidApiVersionParameter", f"'{version}' is not one of {known}.")

    def _parent(self, scope: str, code: str) -> Parent:
        if parent := self._tenant.find(scope):
            return parent
        raise ApiError(404, code, f"The resource '{scope}' was not found.")

    def _begin_write(self, parent: Parent) -> None:
        self._pace(parent, "write")
        self._tenant.take_turn(parent, CONCURRENT)

    def _pace(self, parent: Parent, kind: str) -> None:
        spacing = self._tenant.spacing / (2 if kind == "get" else 1)
        last, now = self._tenant.last_calls.get((parent.client_id, kind)), time.monotonic()
        if last is not None and now < last + spacing:
            refusal = ApiError(429, "TooManyRequests", f"Too many requests for '{parent.name}'.")
            refusal.headers["retry-after"] = str(math.ceil(last + spacing - now))
            raise refusal
        self._tenant.last_calls[parent.client_id, kind] = now


def _is_under(path: str, scope: str) -> bool:
    return f"{path}/".lower().startswith(f"{scope}/".lower())


def _resource(parent: Parent) -> Json:
    # This provider does not keep the usual spelling.
    path = str(parent.resource_id).replace("/resourceGroups/", "/resourcegroups/")
    return {"id": path, "name": parent.name, "type": IDENTITY_TYPE, "location": "westeurope"}


def _credential(parent: Parent, credential: Credential) -> Json:
    return {
        "id": f"{_resource(parent)['id']}/federatedIdentityCredentials/{credential.name}",
        "name": credential.name,
        "type": _CREDENTIAL_TYPE,
        "properties": credential.trust,
    }
