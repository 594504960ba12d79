"""Microsoft Graph: applications, their credentials and owners, and service principals."""

from __future__ import annotations

import re

from fakes.entra_tenant import (
    APP_ROLES,
    GRAPH_APP,
    OWNED_BY,
    ApiError,
    Caller,
    Credential,
    InvalidError,
    Json,
    Parent,
    body_of,
    guid,
    page,
)
from fakes.server import Request, Response

_WRITES_ALL = "Application.ReadWrite.All"
_FIELDS = ("issuer", "subject", "audiences", "description")
_FILTERS = (
    r"(?P<member>appId|displayName|name) eq '(?P<value>[^']*)'",
    r"(?P<member>identifierUris|servicePrincipalNames)/any\((\w):\2 eq '(?P<value>[^']*)'\)",
    r"startswith\((?P<member>displayName), ?'(?P<value>[^']*)'\)",
)


class Graph:
    """Serves one request."""

    def __init__(self, caller: Caller, request: Request) -> None:
        self._caller, self._tenant, self._request = caller, caller.tenant, request

    def serve(self) -> Response:
        # OwnedBy limits only writes: it reads every application.
        self._require(OWNED_BY, _WRITES_ALL, "Application.Read.All")
        # `things(key='value')` becomes `things/key='value'`.
        path = re.sub(r"\((\w+='[^']*')\)", r"/\1", self._request.path)
        match self._request.method, path.split("/")[1:]:
            case "GET", ["v1.0", "applications"]:
                return self._list([self._application(each) for each in self._applications()])
            case "POST", ["v1.0", "applications"]:
                return self._create_application()
            case _, ["v1.0", "applications", key, *rest]:
                return self._under_application(self._find(key), rest)
            case "GET", ["v1.0", "servicePrincipals"]:
                return self._list(self._principals())
            case "POST", ["v1.0", "servicePrincipals"]:
                return self._create_principal()
            case _, ["v1.0", "servicePrincipals", key, *rest]:
                return self._under_principal(key, rest)
        raise _unknown(path)

    def _under_application(self, parent: Parent, rest: list[str]) -> Response:
        match self._request.method, rest:
            case "GET", []:
                return Response.of(self._selected(self._application(parent)))
            case "PATCH", []:
                self._require_owner(parent)
                parent.name = body_of(self._request).get("displayName", parent.name)
                return Response(204)
            case "GET", ["owners"]:
                return self._list([{"id": owner} for owner in sorted(parent.owners)])
            case "POST", ["owners", "$ref"]:
                return self._add_owner(parent)
            case "GET", ["federatedIdentityCredentials"]:
                return self._list([_credential(each) for each in parent.credentials.values()])
            case "POST", ["federatedIdentityCredentials"]:
                self._begin_write(parent)
                body = body_of(self._request)
                name = str(body.pop("name", ""))
                if name.lower() in parent.credentials:
                    code = "Request_MultipleObjectsWithSameKeyValue"
                    raise ApiError(409, code, f"A credential named {name} already exists.")
                return self._create(parent, name, body)
            case _, ["federatedIdentityCredentials", key]:
                return self._one_credential(parent, key)
        raise _unknown("/".join(rest))

    def _one_credential(self, parent: Parent, key: str) -> Response:
        method, name = self._request.method, re.fullmatch(r"name='(.*)'", key)
        if method != "GET":
            self._begin_write(parent)
        for found in parent.credentials.values():
            if key not in (found.id, found.name, f"name='{found.name}'"):
                continue
            match method:
                case "GET":
                    return Response.of(_credential(found))
                case "PATCH":
                    self._put(parent, found.name, body_of(self._request))
                case "DELETE":
                    del parent.credentials[found.name.lower()]
                case _:
                    raise ApiError(405, "Request_BadRequest", "The method is not allowed.")
            return Response(204)
        may_create = self._request.headers.get("prefer") == "create-if-missing"
        if method == "PATCH" and name and may_create:
            return self._create(parent, name[1], body_of(self._request))
        raise _missing(key)

    def _create(self, parent: Parent, name: str, body: Json) -> Response:
        return Response.of(_credential(self._put(parent, name, dict.fromkeys(_FIELDS) | body)), 201)

    def _put(self, parent: Parent, name: str, body: Json) -> Credential:
        if body.pop("name", name) != name:
            raise ApiError(400, "Request_BadRequest", "The property 'name' is immutable.")
        if unknown := body.keys() - _FIELDS:
            raise ApiError(400, "Request_BadRequest", f"Invalid property '{min(unknown)}'.")
        try:
            return self._tenant.put(parent, name, **body)
        except InvalidError as reason:
            raise ApiError(400, "InvalidFederatedIdentityCredentialValue", str(reason)) from None

    def _create_application(self) -> Response:
        self._require(OWNED_BY, _WRITES_ALL)
        parent = self._tenant.add_application(body_of(self._request)["displayName"])
        parent.principal_id = None
        if _WRITES_ALL not in self._caller.app_roles:
            self._tenant.give(parent, self._caller.client)
        return Response.of(self._application(parent), 201)

    def _add_owner(self, parent: Parent) -> Response:
        self._require_owner(parent)
        owner = str(body_of(self._request).get("@odata.id")).rpartition("/")[2]
        if owner not in [each["id"] for each in self._principals()]:
            raise _missing(owner)
        if owner in parent.owners:
            raise ApiError(400, "Request_BadRequest", "The object references already exist.")
        parent.owners.add(owner)
        return Response(204)

    def _create_principal(self) -> Response:
        parent = self._find(f"appId='{body_of(self._request).get('appId')}'")
        self._require_owner(parent)
        if parent.principal_id:
            code = "Request_MultipleObjectsWithSameKeyValue"
            raise ApiError(409, code, "The service principal name is already in use.")
        parent.principal_id = guid()
        return Response.of(_principal(parent), 201)

    def _under_principal(self, key: str, rest: list[str]) -> Response:
        found = [p for p in self._principals() if key in (p["id"], f"appId='{p['appId']}'")]
        if not found:
            raise _missing(key)
        client = self._tenant.find(found[0]["appId"])
        match self._request.method, rest:
            case "GET", []:
                return Response.of(self._selected(found[0]))
            case "GET", ["appRoleAssignments"] if client:
                held = [key for key, role in APP_ROLES.items() if role in client.app_roles]
                return self._list([self._grant(client, role) for role in held])
            case "POST", ["appRoleAssignments"] if client:
                return self._assign(client, body_of(self._request))
        raise _unknown("/".join(rest))

    def _assign(self, client: Parent, body: Json) -> Response:
        self._require("AppRoleAssignment.ReadWrite.All")
        role = str(body.get("appRoleId"))
        if role not in APP_ROLES or body != self._grant(client, role):
            raise ApiError(400, "Request_BadRequest", "Permission being assigned was not found.")
        if APP_ROLES[role] in client.app_roles:
            raise ApiError(400, "Request_BadRequest", "Permission being assigned already exists.")
        client.app_roles.add(APP_ROLES[role])
        return Response.of(body | {"id": guid()}, 201)

    def _grant(self, client: Parent, role: str) -> Json:
        graph = self._tenant.graph_principal
        return {"principalId": client.principal_id, "resourceId": graph, "appRoleId": role}

    def _applications(self) -> list[Parent]:
        return [parent for parent in self._tenant.parents if parent.resource_id is None]

    def _find(self, key: str) -> Parent:
        for parent in self._applications():
            if key.lower() in (parent.object_id, f"appid='{parent.client_id}'"):
                return parent
        raise _missing(key)

    def _application(self, parent: Parent) -> Json:
        found: Json = {"id": parent.object_id, "appId": parent.client_id}
        if expanded := self._request.query.get("$expand"):
            if expanded != "federatedIdentityCredentials":
                raise _unknown(expanded)
            found[expanded] = [_credential(each) for each in parent.credentials.values()]
        return found | {"displayName": parent.name, "identifierUris": []}

    def _principals(self) -> list[Json]:
        graph = Parent("Microsoft Graph", None, GRAPH_APP, guid(), self._tenant.graph_principal)
        roles = [{"id": key, "value": role} for key, role in APP_ROLES.items()]
        own = [_principal(parent) for parent in self._tenant.parents if parent.principal_id]
        return [_principal(graph) | {"appRoles": roles}, *own]

    def _list(self, items: list[Json]) -> Response:
        if asked := self._request.query.get("$filter"):
            items = [item for item in items if _matches(item, asked)]
        return page(self._request, [self._selected(item) for item in items], "@odata.nextLink")

    def _selected(self, item: Json) -> Json:
        query = self._request.query
        if "$select" not in query:
            return item
        members = [*query["$select"].split(","), query.get("$expand")]
        return {member: value for member, value in item.items() if member in members}

    def _require(self, *enough: str) -> None:
        if self._caller.app_roles.isdisjoint(enough):
            message = "Insufficient privileges to complete the operation."
            raise ApiError(403, "Authorization_RequestDenied", message)

    def _require_owner(self, parent: Parent) -> None:
        is_owner = self._caller.client.principal_id in parent.owners
        self._require(_WRITES_ALL, *([OWNED_BY] if is_owner else []))

    def _begin_write(self, parent: Parent) -> None:
        self._require_owner(parent)
        self._tenant.take_turn(parent, "Directory_ConcurrencyViolation")


def _matches(item: Json, asked: str) -> bool:
    for pattern in _FILTERS:
        if (found := re.fullmatch(pattern, asked)) and found["member"] in item:
            held, value = item[found["member"]], found["value"]
            if asked.startswith("startswith"):
                return bool(held.startswith(value))
            return value in held if isinstance(held, list) else bool(value == held)
    raise ApiError(400, "Request_UnsupportedQuery", f"Unsupported query: {asked}")


def _credential(credential: Credential) -> Json:
    named = {"id": credential.id, "name": credential.name, "description": credential.description}
    return named | credential.trust


def _principal(parent: Parent) -> Json:
    return {
        "id": parent.principal_id,
        "appId": parent.client_id,
        "displayName": parent.name,
        "servicePrincipalNames": [parent.client_id],
    }


def _missing(key: str) -> ApiError:
    return ApiError(404, "Request_ResourceNotFound", f"Resource '{key}' does not exist.")


def _unknown(segment: str) -> ApiError:
    return ApiError(400, "BadRequest", f"Resource not found for the segment '{segment}'.")
