"""What one Entra tenant holds, and the rules that ARM and Graph share."""

from __future__ import annotations

import re
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from fakes.server import Request, Response

Json = dict[str, Any]

AUDIENCE = "api://AzureADTokenExchange"
GRAPH_APP = "00000003-0000-0000-c000-000000000000"
IDENTITY_TYPE = "Microsoft.ManagedIdentity/userAssignedIdentities"
CREDENTIAL_CONTRIBUTOR = "Managed Identity Federated Identity Credential Contributor"
OWNED_BY = "Application.ReadWrite.OwnedBy"
APP_ROLES = {
    "18a4783c-866b-4cc7-a460-3d5e5662c884": OWNED_BY,
    "1bfefb4e-e0b5-418b-a88f-73c46d2cc8e9": "Application.ReadWrite.All",
    "9a5d68dd-52b0-4cc2-bd40-abcf44ac3a30": "Application.Read.All",
    "06b708a9-e830-4db3-a914-8e69da51d44f": "AppRoleAssignment.ReadWrite.All",
}
PAGE = 3


def guid() -> str:
    return str(uuid.uuid4())


class ApiError(Exception):
    """Ends a call to ARM or Graph."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.headers: dict[str, str] = {}


class InvalidError(Exception):
    """A credential breaks a rule. Each API has its own code for that."""


@dataclass
class Credential:
    name: str
    issuer: str
    subject: str
    audiences: list[str]
    description: str | None = None
    id: str = field(default_factory=guid)
    works_from: float = field(default=0, compare=False)

    @property
    def trust(self) -> Json:
        return {"issuer": self.issuer, "subject": self.subject, "audiences": list(self.audiences)}


@dataclass(eq=False)
class Parent:
    """An application, or with a `resource_id` a managed identity."""

    name: str
    resource_id: str | None = None
    client_id: str = field(default_factory=guid)
    object_id: str = field(default_factory=guid)
    # Of its service principal, without which it cannot sign in.
    principal_id: str | None = field(default_factory=guid)
    secret: str | None = None
    owners: set[str] = field(default_factory=set)
    app_roles: set[str] = field(default_factory=set)
    # By name in lower case.
    credentials: dict[str, Credential] = field(default_factory=dict)
    is_being_written: bool = False


@dataclass(frozen=True)
class Assignment:
    principal_id: str
    role: str
    scope: str
    name: str = field(default_factory=guid, compare=False)


@dataclass(frozen=True)
class Caller:
    """What an access token says. Graph's roles are in it, and ARM looks its own up each time."""

    tenant: Tenant
    client: Parent
    resource: str
    app_roles: frozenset[str]
    expires: float


class Tenant:
    """The public methods are what its administrator can do in the portal."""

    def __init__(self, lock: threading.Condition) -> None:
        self.id, self.subscription = guid(), guid()
        self.graph_principal = guid()
        self.parents: list[Parent] = []
        self.assignments: list[Assignment] = []
        # Seconds until a credential that was written works. What it replaces stops at once.
        self.propagation = 0.0
        self.write_takes = 0.05
        # Seconds between an identity's writes, or lists, and half that between its reads. Azure's
        # is 4.
        self.spacing = 0.0
        self.last_calls: dict[tuple[str, str], float] = {}
        self._lock = lock

    def group(self, name: str) -> str:
        return f"/subscriptions/{self.subscription}/resourceGroups/{name}"

    def add_managed_identity(self, name: str, group: str = "Prod") -> Parent:
        self.parents.append(Parent(name, f"{self.group(group)}/providers/{IDENTITY_TYPE}/{name}"))
        return self.parents[-1]

    def add_application(self, name: str) -> Parent:
        self.parents.append(Parent(name))
        return self.parents[-1]

    def give(self, parent: Parent, manager: Parent) -> None:
        """Lets `manager` write the parent's credentials, with the least rights that do."""
        principal = str(manager.principal_id)
        with self._lock:
            if parent.resource_id is None:
                parent.owners.add(principal)
                return
            group = parent.resource_id.partition("/providers/")[0]
            self.assignments += [
                Assignment(principal, CREDENTIAL_CONTRIBUTOR, parent.resource_id),
                Assignment(principal, "Reader", group),
            ]

    def delete(self, parent: Parent) -> None:
        """The role assignments on it go with it."""
        scope = (parent.resource_id or "").lower()
        with self._lock:
            self.parents.remove(parent)
            self.assignments = [each for each in self.assignments if each.scope.lower() != scope]

    def find(self, reference: str) -> Parent | None:
        """By client ID or resource ID."""
        for parent in list(self.parents):
            if reference.lower() in (parent.client_id, (parent.resource_id or "-").lower()):
                return parent
        return None

    def put(self, parent: Parent, name: str, **fields: Any) -> Credential:
        """Makes or changes a credential. Fields that are left out stay."""
        with self._lock:
            old = parent.credentials.get(name.lower())
            kept = old.trust | {"description": old.description} if old else {}
            fields = {"audiences": [AUDIENCE]} | kept | fields
            _check(name, fields, [each for each in parent.credentials.values() if each is not old])
            new = Credential(old.name if old else name, **fields, id=old.id if old else guid())
            if old and old.trust == new.trust:
                new.works_from = old.works_from
            else:
                new.works_from = time.monotonic() + self.propagation
            parent.credentials[name.lower()] = new
            return new

    def propagate(self) -> None:
        """Stands in for the wait."""
        with self._lock:
            for parent in self.parents:
                for credential in parent.credentials.values():
                    credential.works_from = 0

    def take_turn(self, parent: Parent, code: str) -> None:
        """Spends the moment that a write takes, in which another under the parent is refused."""
        if parent.is_being_written:
            raise ApiError(409, code, f"Concurrent writes under '{parent.name}' are not supported.")
        parent.is_being_written = True
        self._lock.wait(self.write_takes)
        parent.is_being_written = False


def _check(name: str, fields: Json, others: list[Credential]) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{2,119}", name):
        raise InvalidError(f"Federated Identity Credential name '{name}' is invalid.")
    issuer, subject, audiences = (fields.get(each) for each in ("issuer", "subject", "audiences"))
    if not isinstance(audiences, list) or len(audiences) != 1:
        raise InvalidError("Federated identity credentials must have exactly one audience.")
    texts = [issuer, subject, *audiences]
    if not all(isinstance(text, str) and text for text in texts):
        raise InvalidError("Federated Identity Credential from HTTP body has empty properties.")
    if any(len(str(text)) > 600 for text in (*texts, fields.get("description") or "")):
        raise InvalidError("A property is longer than 600 characters.")
    if any((each.issuer, each.subject) == (issuer, subject) for each in others):
        raise InvalidError("Issuer and subject combination already exists for this parent.")
    if len(others) >= 20:
        raise InvalidError("The limit of 20 federated identity credentials has been reached.")


def body_of(request: Request) -> Json:
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise ApiError(415, "UnsupportedMediaType", "The content type must be application/json.")
    try:
        body = request.json()
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise ApiError(400, "BadRequest", "The request content is not a JSON object.")
    return body


def page(request: Request, items: list[Json], link: str) -> Response:
    """A few of the items, and under `link` the URL of the next few."""
    start = int(request.query.get("$skiptoken", "0"))
    reply: Json = {"value": items[start : start + PAGE]}
    if start + PAGE < len(items):
        target = re.sub(r"[?&](\$|%24)skiptoken=\d+", "", request.target)
        joint = "&" if "?" in target else "?"
        reply[link] = f"https://{request.headers['host']}{target}{joint}$skiptoken={start + PAGE}"
    return Response.of(reply)
