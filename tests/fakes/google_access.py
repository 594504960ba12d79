"""Projects, service accounts and roles, their policies, and what those let a caller do."""

from __future__ import annotations

import base64
import copy
import hashlib
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from fakes import google_cel as cel
from fakes.google_api import ApiError, Json, require

POOL_ADMIN = "roles/iam.workloadIdentityPoolAdmin"
VIEWER = "roles/iam.serviceAccountViewer"
USER = "roles/iam.workloadIdentityUser"
TOKEN_CREATOR = "roles/iam.serviceAccountTokenCreator"
MODIFIED = "iam.googleapis.com/modifiedGrantsByRole"
# What a custom role may include.
GRANTABLE = [f"iam.serviceAccounts.{verb}" for verb in ("get", "getIamPolicy", "setIamPolicy")]

# The permissions of each role, as a pattern.
_ROLES = {
    "roles/owner": r"(?!iam\.serviceAccounts\.getAccessToken).*",
    POOL_ADMIN: r"iam\.workloadIdentityPool(Provider)?s\.\w+|resourcemanager\.projects\.get",
    VIEWER: r"iam\.serviceAccounts\.(get|getIamPolicy|list)|resourcemanager\.projects\.get",
    USER: r"iam\.serviceAccounts\.(get|getAccessToken|list)",
    TOKEN_CREATOR: r"iam\.serviceAccounts\.(get|getAccessToken|list)",
    "roles/iam.serviceAccountUser": r"iam\.serviceAccounts\.(actAs|get|list)",
}
_MEMBER = re.compile(
    r"(user|group|serviceAccount):\S+@\S+"
    r"|principal(?P<set>Set)?://iam\.googleapis\.com/"
    r"(?P<pool>projects/\d+/locations/global/workloadIdentityPools/[a-z0-9-]+)/"
    r"(?(set)(\*|group/.+|attribute\.[a-z0-9_]+/.+)|subject/.+)"
)

# A role, a member, and the condition as JSON.
Grant = tuple[str, str, str]


@dataclass(frozen=True)
class Caller:
    """Whom an access token stands for. `pool` is set if it came from an exchange."""

    members: frozenset[str]
    scopes: tuple[str, ...]
    expires: float
    pool: str | None = None


@dataclass
class Policy:
    grants: set[Grant] = field(default_factory=set)
    etag: str = "ACAB"

    def replace(self, grants: set[Grant]) -> None:
        self.grants, self.etag = grants, base64.b64encode(secrets.token_bytes(8)).decode()

    @property
    def version(self) -> int:
        return 3 if any(condition != "null" for _, _, condition in self.grants) else 1

    def view(self, version: int = 3) -> Json:
        """Below version 3 a condition is hidden, and its role is renamed."""
        require(version in (0, 1, 3), f"Invalid policy version {version}.")
        bindings: dict[tuple[str, str], Json] = {}
        for role, member, condition in sorted(self.grants):
            binding = {"role": role, "members": [], "condition": json.loads(condition)}
            if version < 3 and binding.pop("condition"):
                digest = hashlib.sha256(condition.encode()).hexdigest()[:20]
                binding["role"] = f"{role}_withcond_{digest}"
            bindings.setdefault((role, condition), binding)["members"].append(member)
        shown = min(self.version, max(version, 1)) if bindings else 0
        return {"version": shown, "etag": self.etag, "bindings": list(bindings.values())}


@dataclass
class Project:
    id: str
    number: str
    services: set[str] = field(default_factory=set)
    policy: Policy = field(default_factory=Policy)

    @property
    def pools(self) -> str:
        return f"projects/{self.number}/locations/global/workloadIdentityPools"


@dataclass
class Account:
    email: str
    project: Project
    unique_id: str = field(default_factory=lambda: str(10**20 + secrets.randbelow(10**19)))
    policy: Policy = field(default_factory=Policy)

    def view(self) -> Json:
        name = f"projects/{self.project.id}/serviceAccounts/{self.email}"
        ids = {"projectId": self.project.id, "uniqueId": self.unique_id}
        return {"name": name, "email": self.email, **ids}


def grant(role: str, member: str, condition: Json | None = None) -> Grant:
    return role, member, json.dumps(condition, sort_keys=True)


def denied(permission: str) -> ApiError:
    message = f"Permission '{permission}' denied on resource (or it may not exist)."
    return ApiError("PERMISSION_DENIED", message)


class Access:
    def __init__(self, has_pool: Callable[[str], bool]) -> None:
        self.projects: dict[str, Project] = {}
        self.accounts: dict[str, Account] = {}
        self.custom_roles: dict[str, Json] = {}
        self._has_pool = has_pool

    def find_project(self, id_or_number: str) -> Project | None:
        return next((p for p in self.projects.values() if id_or_number in (p.id, p.number)), None)

    def project(self, caller: Caller, permission: str, id_or_number: str) -> Project:
        project = self.find_project(id_or_number)
        if not project or not self._allows(caller, permission, project.policy):
            raise denied(permission)
        return project

    def account(
        self, caller: Caller, permission: str, parent: str, email: str, modified: set[str]
    ) -> Account:
        """Only a caller with the permission on the whole project learns that one is missing."""
        account = self.accounts.get(email)
        if not account or parent not in ("-", account.project.id, account.project.number):
            self.project(caller, permission, parent)
            raise ApiError("NOT_FOUND", "Unknown service account")
        policies = (account.policy, account.project.policy)
        if not any(self._allows(caller, permission, each, modified) for each in policies):
            raise denied(permission)
        return account

    def set_account_policy(self, caller: Caller, parent: str, email: str, request: Json) -> Json:
        account = self.accounts.get(email)
        changed = _grants(request.get("policy") or {}) ^ (
            account.policy.grants if account else set()
        )
        modified = {role for role, _, _ in changed}
        account = self.account(caller, "iam.serviceAccounts.setIamPolicy", parent, email, modified)
        return self.set_policy(account.policy, request)

    def set_policy(self, policy: Policy, request: Json) -> Json:
        """Without an etag this overwrites whatever is there, conditions included."""
        require(request.get("policy") is not None, "A policy is required.")
        new = request["policy"]
        version, wanted = new.get("version") or 1, Policy(_grants(new))
        # An etag is bytes, which JSON may have in either alphabet of Base64.
        if new.get("etag") and new["etag"].replace("-", "+").replace("_", "/") != policy.etag:
            message = "There were concurrent policy changes. Please retry the whole"
            raise ApiError("ABORTED", f"{message} read-modify-write with exponential backoff.")
        needed = max(wanted.version, policy.version if new.get("etag") else 1)
        require(version in (needed, 3), f"Specified policy version ({version}) must be {needed}.")
        require(all(b.get("members") for b in new.get("bindings") or []), "A binding is empty.")
        require(len(wanted.grants) <= 1500, "The policy has more than 1,500 principals.")
        for added in wanted.grants - policy.grants:
            self._check(added)
        if "bindings" in (request.get("updateMask") or "bindings").split(","):
            policy.replace(wanted.grants)
        return policy.view()

    def create_role(self, project: Project, role_id: str, role: Json) -> Json:
        require(re.fullmatch(r"[\w.]{3,64}", role_id), f"The role ID '{role_id}' is not valid.")
        for permission in role.get("includedPermissions", []):
            require(permission in GRANTABLE, f"Permission {permission} is not valid.")
        name = f"projects/{project.id}/roles/{role_id}"
        if name in self.custom_roles:
            raise ApiError("ALREADY_EXISTS", f"A role named {role_id} already exists.")
        self.custom_roles[name] = copy.deepcopy(role) | {"name": name, "etag": "BwYAAAAAAAE="}
        return self.custom_roles[name]

    def _check(self, added: Grant) -> None:
        role, member, text = added
        require(role in _ROLES or role in self.custom_roles, f"Role {role} is not supported.")
        if not (found := _MEMBER.fullmatch(member)):
            raise ApiError("INVALID_ARGUMENT", f"The member {member} is of an unknown type.")
        if pool := found["pool"]:
            require(self._has_pool(pool), f"Identity Pool does not exist ({pool}).")
        if condition := json.loads(text):
            require(condition.get("title"), "A condition needs a title.")
            try:
                cel.check(condition.get("expression", ""))
            except cel.CelError as error:
                raise ApiError("INVALID_ARGUMENT", str(error)) from None

    def _allows(
        self, caller: Caller, permission: str, policy: Policy, modified: set[str] | None = None
    ) -> bool:
        api = {MODIFIED: sorted(modified)} if modified else {}
        return any(
            member in caller.members
            and self._includes(role, permission)
            and (text == "null" or cel.holds(json.loads(text)["expression"], api=api))
            for role, member, text in policy.grants
        )

    def _includes(self, role: str, permission: str) -> bool:
        if role in self.custom_roles:
            return permission in self.custom_roles[role].get("includedPermissions", [])
        return bool(re.fullmatch(_ROLES[role], permission))


def _grants(policy: Json) -> set[Grant]:
    return {
        grant(binding.get("role") or "", member, binding.get("condition"))
        for binding in policy.get("bindings") or []
        for member in binding.get("members") or []
    }
