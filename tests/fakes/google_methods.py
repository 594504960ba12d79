"""The methods of Google's APIs that keywell and its set-up commands call, behind their checks."""

from __future__ import annotations

import re
import secrets
import ssl
import threading
import time
from datetime import UTC, datetime

import jwt

from fakes import google_sts as sts
from fakes.google_access import GRANTABLE, Access, Caller
from fakes.google_api import ApiError, Call, Json, require
from fakes.google_pools import Pools, pool_of

_POOLS = "iam.projects.locations.workloadIdentityPools."
_IMPERSONATE = "iamcredentials.projects.serviceAccounts.generateAccessToken"


class Methods:
    def __init__(self, context: ssl.SSLContext) -> None:
        self.lock = threading.RLock()
        self.pools = Pools()
        self.access = Access(self.pools.is_live)
        self._context = context
        self._tokens: dict[str, Caller] = {}

    def issue(self, caller: Caller) -> str:
        token = f"ya29.{secrets.token_urlsafe(48)}"
        self._tokens[token] = caller
        return token

    def serve(self, call: Call, authorization: str | None) -> Json:
        with self.lock:
            self.pools.catch_up()
            if call.method != "sts.token":
                return self._dispatch(call, self._caller(call, authorization or ""))
            if authorization:
                raise ApiError("UNAUTHENTICATED", "An exchange takes no Authorization header.")
            name = sts.provider_name(call.body)
            if not self.pools.is_usable(name):
                description = 'The target service indicated by the "audience" parameters is'
                description += " invalid. The pool or provider is disabled, deleted or missing."
                raise sts.ExchangeError("invalid_target", description)
            provider = self.pools.get(name)
        # Outside the lock: it fetches from the issuer.
        members = sts.members(provider, call.body["subjectToken"], self._context)
        scopes = tuple(call.body["scope"].split())
        expires = jwt.decode(call.body["subjectToken"], options={"verify_signature": False})["exp"]
        return {
            "access_token": self.issue(Caller(members, scopes, expires, pool_of(name))),
            "issued_token_type": f"{sts.TOKEN_TYPE}access_token",
            "token_type": "Bearer",
            "expires_in": int(expires - time.time()),
        }

    def _caller(self, call: Call, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        caller = self._tokens.get(token) if scheme == "Bearer" else None
        is_stopped = caller and caller.pool and not self.pools.is_usable(caller.pool)
        if not caller or is_stopped or caller.expires < time.time():
            raise ApiError("UNAUTHENTICATED", "Request had invalid authentication credentials.")
        enough = {sts.CLOUD_PLATFORM}
        if call.method == _IMPERSONATE:
            enough.add("https://www.googleapis.com/auth/iam")
        if enough.isdisjoint(caller.scopes):
            raise ApiError("PERMISSION_DENIED", "Request had insufficient authentication scopes.")
        # A federated caller's calls are counted against its pool's project.
        home = self.access.find_project(caller.pool.split("/")[1]) if caller.pool else None
        service = f"{call.method.partition('.')[0]}.googleapis.com"
        if home and service not in home.services:
            message = f"{service} has not been used in project {home.number} or it is disabled."
            raise ApiError("PERMISSION_DENIED", message)
        return caller

    def _dispatch(self, call: Call, caller: Caller) -> Json:
        if call.method.startswith(_POOLS):
            return self._pools(call, caller)
        if ".serviceAccounts." in call.method:
            return self._accounts(call, caller)
        return self._set_up(call, caller)

    def _pools(self, call: Call, caller: Caller) -> Json:
        *path, verb = call.method.removeprefix(_POOLS).split(".")
        kind = "workloadIdentityPoolProvider" if "providers" in path else "workloadIdentityPool"
        permission = f"iam.{kind}s.{'update' if verb == 'patch' else verb}"
        project = self.access.project(caller, permission, call.ids[0])
        require(call.ids[1] == "global", "The only supported location is global.")
        ids = list(call.ids[2:])
        collection = (
            f"{project.pools}/{ids.pop(0)}/providers" if "providers" in path else project.pools
        )
        name, pools = "/".join([collection, *ids[:1]]), self.pools
        match verb:
            case "get" if "operations" in path:
                return pools.poll(f"{name}/operations/{ids[1]}")
            case "get":
                return pools.get(name)
            case "list":
                show_deleted = call.query.get("showDeleted", "").lower() == "true"
                return call.page(f"{kind}s", pools.under(collection, show_deleted))
            case "create":
                new_id = call.query.get(f"{kind}Id", "")
                return pools.start(lambda: pools.created(collection, new_id, call.body))
            case "patch":
                mask = call.query.get("updateMask", "")
                return pools.start(lambda: pools.patched(name, mask, call.body))
            case "delete":
                return pools.start(lambda: pools.deleted(name))
            case "undelete":
                return pools.start(lambda: pools.undeleted(name))
        raise _unimplemented(call)

    def _accounts(self, call: Call, caller: Caller) -> Json:
        access, verb = self.access, call.method.rpartition(".")[2]
        permission = f"iam.serviceAccounts.{verb}"
        match verb, call.ids:
            case "list", [parent]:
                project = access.project(caller, permission, parent)
                accounts = [a.view() for a in access.accounts.values() if a.project is project]
                return call.page("accounts", accounts)
            case "get", [parent, email]:
                return access.account(caller, permission, parent, email, set()).view()
            case "getIamPolicy", [parent, email]:
                policy = access.account(caller, permission, parent, email, set()).policy
                return policy.view(int(call.query.get("options.requestedPolicyVersion", 0)))
            case "testIamPermissions", [parent, email]:
                held = [
                    each
                    for each in call.body["permissions"]
                    if self._may(caller, each, parent, email)
                ]
                return {"permissions": held} if held else {}
            case "setIamPolicy", [parent, email]:
                return access.set_account_policy(caller, parent, email, call.body)
            case "generateAccessToken", [parent, email]:
                require(parent == "-", "The project must be the wildcard '-'.")
                access.account(caller, "iam.serviceAccounts.getAccessToken", "-", email, set())
                return self._impersonate(email, call.body)
        raise _unimplemented(call)

    def _may(self, caller: Caller, permission: str, parent: str, email: str) -> bool:
        try:
            self.access.account(caller, permission, parent, email, set())
        except ApiError as error:
            if error.status != "PERMISSION_DENIED":
                raise
            return False
        return True

    def _impersonate(self, email: str, request: Json) -> Json:
        require(request.get("scope"), "Scope required.")
        lifetime = request.get("lifetime") or "3600s"
        is_valid = re.fullmatch(r"\d+s", lifetime) and int(lifetime[:-1]) <= 3600
        require(is_valid, "The lifetime must be a duration of at most 3600s.")
        expires = time.time() + int(lifetime[:-1])
        caller = Caller(frozenset({f"serviceAccount:{email}"}), tuple(request["scope"]), expires)
        expire_time = f"{datetime.fromtimestamp(expires, UTC):%Y-%m-%dT%H:%M:%SZ}"
        return {"accessToken": self.issue(caller), "expireTime": expire_time}

    def _set_up(self, call: Call, caller: Caller) -> Json:
        """What only `gcloud` calls."""
        access = self.access
        permission = call.method.removeprefix("cloud").replace("iam.projects.", "iam.")
        match call.method, call.ids:
            case "serviceusage.services.batchEnable", ["projects", parent]:
                project = access.project(caller, "serviceusage.services.enable", parent)
                project.services.update(call.body["serviceIds"])
                return {"name": "operations/noop.DONE_OPERATION", "done": True}
            case "cloudresourcemanager.projects.getIamPolicy", [parent]:
                version = call.body.get("options", {}).get("requestedPolicyVersion", 0)
                return access.project(caller, permission, parent).policy.view(version)
            case "cloudresourcemanager.projects.setIamPolicy", [parent]:
                policy = access.project(caller, permission, parent).policy
                return access.set_policy(policy, call.body)
            case "iam.permissions.queryTestablePermissions", []:
                return {"permissions": [{"name": name, "stage": "GA"} for name in GRANTABLE]}
            case "iam.projects.roles.create", [parent]:
                project = access.project(caller, permission, parent)
                return access.create_role(project, call.body["roleId"], call.body["role"])
            case "iam.projects.roles.get", [parent, role]:
                name = f"projects/{access.project(caller, permission, parent).id}/roles/{role}"
                if name not in access.custom_roles:
                    raise ApiError("NOT_FOUND", f"The role named {name} was not found.")
                return access.custom_roles[name]
        raise _unimplemented(call)


def _unimplemented(call: Call) -> ApiError:
    return ApiError("UNIMPLEMENTED", f"The fake lacks {call.method}.")
