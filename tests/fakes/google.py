"""A stateful Google Cloud: workload identity pools, service accounts, STS and impersonation.

Requests must fit Google's discovery documents, and callers have only what the policies grant.
Where behaviour is not documented, the fake takes the reading that is hardest on a client.
"""

from __future__ import annotations

import json
import math
import re
from typing import Any
from urllib.parse import urlencode

from fakes import google_sts as sts
from fakes.google_access import (
    MODIFIED,
    POOL_ADMIN,
    USER,
    VIEWER,
    Account,
    Caller,
    Policy,
    Project,
    grant,
)
from fakes.google_api import ApiError, Json, parse, without_defaults
from fakes.google_methods import Methods
from fakes.google_pools import is_provider, pool_of
from fakes.server import Request, Response, Server
from harness.tls import Authority
from harness.waiting import until

PROJECT, NUMBER = "acme-prod", "123456789012"
OWNER = "user:owner@example.com"

_ONLY_USERS = {
    "title": "keywell",
    "expression": f"api.getAttribute('{MODIFIED}', []).hasOnly(['{USER}'])",
}
_WRITES = re.compile(r"\.(create|patch|delete|undelete|setIamPolicy)$")


class Google(Server):
    """The public methods are what the projects' owner can do. They take effect at once."""

    def __init__(self, authority: Authority) -> None:
        super().__init__(authority, self._handle)
        self.endpoint = f"{self.url}/{{service}}"
        # The changes that were asked for over HTTP, and why each refused request was refused.
        self.writes: list[str] = []
        self.refusals: list[str] = []
        self._methods = Methods(authority.client_context())
        self._lock, self._access = self._methods.lock, self._methods.access
        self.pools = self._methods.pools
        owner = Caller(frozenset({OWNER}), (sts.CLOUD_PLATFORM,), math.inf)
        self.owner_token = self._methods.issue(owner)
        self._managers: list[str] = []
        self._given: set[str] = set()
        self.add_project(PROJECT, NUMBER)

    def connection(self, issuer: str, subject: str, project: str = PROJECT) -> Json:
        """Does what keywell's set-up commands do, and returns its connection JSON."""
        with self._lock:
            home, login = self._access.projects[project], f"stack{len(self._managers)}-login"
            home.services |= {f"{name}.googleapis.com" for name in ("iam", "iamcredentials", "sts")}
            pool = self.create_pool(login, project)
            condition = f"assertion.sub == '{subject}'"
            self.create_provider(pool, "register", issuer, attributeCondition=condition)
            self._managers.append(f"principal://iam.googleapis.com/{pool}/subject/{subject}")
            self.grant(project, POOL_ADMIN, self._managers[-1])
            self.grant(project, VIEWER, self._managers[-1])
            for email in self._given:
                self._give(email)
        return {
            "party": "google",
            "project": project,
            "projectNumber": home.number,
            "provider": f"{login}/register",
            "endpoint": self.endpoint,
            "caPem": self.authority.pem,
        }

    def add_project(self, project: str, number: str) -> None:
        with self._lock:
            self._access.projects[project] = Project(project, number)
            self.grant(project, "roles/owner", OWNER)

    def add_service_account(self, name: str, project: str = PROJECT, given: bool = True) -> str:
        """Returns its e-mail. If it is `given`, every `connection` may bind workloads to it."""
        email = f"{name}@{project}.iam.gserviceaccount.com"
        with self._lock:
            self._access.accounts.setdefault(email, Account(email, self._access.projects[project]))
            if given:
                self._given.add(email)
                self._give(email)
        return email

    def add_default_account(self, email: str) -> None:
        """One of Google's making, whose address does not name its project."""
        with self._lock:
            self._access.accounts[email] = Account(email, self._access.projects[PROJECT])

    def delete_service_account(self, email: str) -> None:
        with self._lock:
            del self._access.accounts[email]
            self._given.discard(email)

    def bindings(self, resource: str) -> list[Json]:
        """The policy of a project by its ID, or of a service account by its e-mail."""
        with self._lock:
            return list(without_defaults(self._policy(resource).view()["bindings"]))

    def members(self, resource: str, role: str = USER) -> list[str]:
        return [m for b in self.bindings(resource) if b["role"] == role for m in b["members"]]

    def grant(self, resource: str, role: str, member: str, condition: Json | None = None) -> None:
        with self._lock:
            policy = self._policy(resource)
            wanted = Policy(policy.grants | {grant(role, member, condition)}, policy.etag)
            if wanted.grants != policy.grants:
                self._access.set_policy(policy, {"policy": wanted.view() | {"version": 3}})

    def revoke(self, resource: str, role: str, member: str) -> None:
        with self._lock:
            policy = self._policy(resource)
            policy.replace({each for each in policy.grants if each[:2] != (role, member)})

    def create_pool(self, pool_id: str, project: str = PROJECT, **fields: Any) -> str:
        """Returns the full name, by which the methods below know a pool or a provider."""
        with self._lock:
            collection = self._access.projects[project].pools
            return self.pools.store(self.pools.created(collection, pool_id, fields))

    def create_provider(self, pool: str, provider_id: str, issuer: str, **fields: Any) -> str:
        plain = {
            "oidc": {"issuerUri": issuer},
            "attributeMapping": {"google.subject": "assertion.sub"},
        }
        with self._lock:
            provider = self.pools.created(f"{pool}/providers", provider_id, plain | fields)
            return self.pools.store(provider)

    def get(self, name: str) -> Json:
        with self._lock:
            return self.pools.get(name)

    def edit(self, name: str, **fields: Any) -> None:
        with self._lock:
            self.pools.store(self.pools.patched(name, ",".join(fields), fields))

    def delete(self, name: str) -> None:
        with self._lock:
            self.pools.store(self.pools.deleted(name))

    def purge(self, name: str) -> None:
        """Stands in for the 30 days after a deletion."""
        with self._lock:
            self.pools.purge(name)

    def await_operations(self, issuer_name: str) -> None:
        """Until those in the issuer's pools have ended, also the ones that nobody polls."""

        def have_ended() -> bool:
            with self._lock:
                self.pools.catch_up()
                return not self.pools.is_busy(f"/kw-{issuer_name}-")

        until(have_ended, "the end of Google's operations")

    def trust(self, issuer: str) -> Json:
        """What is held for an issuer's URL, without the parts of names that are its own."""
        short = issuer.rpartition("/")[2]
        with self._lock:
            self.pools.catch_up()
            stored, is_live = self.pools.stored, self.pools.is_live
            providers = [n for n in stored if stored[n].get("oidc", {}).get("issuerUri") == issuer]
            # A pool that has no provider yet is known only by its name.
            named = rf".*/workloadIdentityPools/kw-{re.escape(short)}-[^-/]+"
            pools = {*map(pool_of, providers), *(n for n in stored if re.fullmatch(named, n))}
            members = [
                f"{email} {role} {member}"
                for email, account in self._access.accounts.items()
                for role, member, _ in account.policy.grants
                if any(f"/{pool}/" in member for pool in pools)
            ]
            held = {
                "pools": [_settings(stored[name]) for name in sorted(pools) if is_live(name)],
                "providers": [_settings(stored[name]) for name in providers if is_live(name)],
                "members": sorted(members),
            }
        text = json.dumps({kind: found for kind, found in held.items() if found})
        for name in (*providers, *pools):
            text = text.replace(
                name.rpartition("/")[2], "PROVIDER" if is_provider(name) else "POOL"
            )
        text = re.sub(r"(attribute\.id_\w+_)[0-9a-f]{6,}\b", r"\1HASH", text)
        return dict(json.loads(text.replace(issuer, "URL").replace(short, "ISSUER")))

    def exchange(self, audience: str, token: str) -> Response:
        form = {
            "grant_type": sts.GRANT_TYPE,
            "audience": audience.removeprefix("https:"),
            "scope": sts.CLOUD_PLATFORM,
            "requested_token_type": f"{sts.TOKEN_TYPE}access_token",
            "subject_token_type": f"{sts.TOKEN_TYPE}jwt",
            "subject_token": token,
        }
        headers = {"content-type": "application/x-www-form-urlencoded"}
        return self._handle(Request("POST", "/sts/v1/token", headers, urlencode(form).encode()))

    def call(self, access_token: str, method: str, path: str, body: object = None) -> Response:
        """A request that goes around the proxy. `path` starts with the service: `/iam/v1/…`."""
        headers = {"authorization": f"Bearer {access_token}", "content-type": "application/json"}
        content = b"" if body is None else json.dumps(body).encode()
        return self._handle(Request(method, path, headers, content))

    def admits(self, credential_file: str | Json, token: str) -> bool:
        """Whether the exchange works, and the impersonation too if the file asks for one."""
        file = json.loads(credential_file) if isinstance(credential_file, str) else credential_file
        reply = self.exchange(file["audience"], token)
        if reply.status == 200 and (url := file.get("service_account_impersonation_url")):
            path, body = url.removeprefix(self.url), {"scope": [sts.CLOUD_PLATFORM]}
            reply = self.call(reply.json()["access_token"], "POST", path, body)
        return reply.status == 200

    def _policy(self, resource: str) -> Policy:
        return (self._access.accounts.get(resource) or self._access.projects[resource]).policy

    def _give(self, email: str) -> None:
        project = self._access.accounts[email].project
        role = f"projects/{project.id}/roles/binder"
        if role not in self._access.custom_roles:
            permissions = {"includedPermissions": ["iam.serviceAccounts.setIamPolicy"]}
            self._access.create_role(project, "binder", permissions)
        for manager in self._managers:
            self.grant(project.id, VIEWER, manager)
            self.grant(email, role, manager, _ONLY_USERS)

    def _handle(self, request: Request) -> Response:
        try:
            call = parse(request)
            if _WRITES.search(call.method):
                self.writes.append(f"{request.method} {request.path}")
            reply = self._methods.serve(call, request.headers.get("authorization"))
            return Response.of(without_defaults(reply))
        except (ApiError, sts.ExchangeError) as refusal:
            self.refusals.append(f"{request.method} {request.path}: {refusal}")
            return refusal.response


def _settings(resource: Json) -> Json:
    """Less the description, which has the owner's marker."""
    return {k: v for k, v in resource.items() if k not in ("description", "displayName", "state")}
