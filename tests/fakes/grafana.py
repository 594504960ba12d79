"""A stateful Grafana API: the service accounts of one organisation, and their tokens."""

from __future__ import annotations

import itertools
import secrets
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from fakes.server import RefusedError, Request, Response, Server
from harness.tls import Authority

Json = dict[str, Any]

_ROLES = ["None", "Viewer", "Editor", "Admin"]


@dataclass
class _Token:
    id: int
    account: int
    name: str
    key: str
    created: datetime
    expiration: datetime | None
    last_used: datetime | None = None

    @property
    def expired(self) -> bool:
        return self.expiration is not None and self.expiration <= _now()

    def view(self) -> Json:
        left = self.expiration - _now() if self.expiration else timedelta.max
        return {
            "id": self.id,
            "name": self.name,
            "created": _text(self.created),
            "lastUsedAt": _text(self.last_used),
            "expiration": _text(self.expiration),
            "secondsUntilExpiration": max(left.total_seconds(), 0) if left.days < 7 else 0,
            "hasExpired": self.expired,
            "isRevoked": False,
        }


class Grafana(Server):
    """The public methods are what an administrator can do in the user interface."""

    def __init__(self, authority: Authority) -> None:
        super().__init__(authority, self._handle)
        self.max_seconds_to_live: int | None = None
        self.token_expiration_day_limit: int | None = None
        self.page_limit = 1000
        self._lock = threading.RLock()
        self._ids = itertools.count(2)
        self._accounts: dict[int, Json] = {}
        self._tokens: dict[int, _Token] = {}

    def connection(self, role: str = "Admin") -> Json:
        """Makes a managing account and returns keywell's connection JSON for it."""
        name = f"manager-{secrets.token_hex(4)}"
        token = self.create_token(self.create_account(name, role)["id"], name)
        return {"party": "grafana", "url": self.url, "caPem": self.authority.pem, "token": token}

    def accounts(self, containing: str = "") -> list[Json]:
        with self._lock:
            return [
                self._view(account)
                for account in self._accounts.values()
                if containing.lower() in f"{account['name'].lower()}\n{account['login']}"
            ]

    def create_account(self, name: str, role: str = "Viewer", disabled: bool = False) -> Json:
        login = f"sa-1-{name.lower().replace(' ', '-')}"
        with self._lock:
            if any(account["login"] == login for account in self._accounts.values()):
                raise _typed(400, "ErrAlreadyExists", "service account already exists")
            account_id = next(self._ids)
            self._accounts[account_id] = {
                "id": account_id,
                "uid": f"u{secrets.token_hex(6)}",
                "name": name,
                "login": login,
                "orgId": 1,
                "isDisabled": disabled,
                "role": role,
                "avatarUrl": "",
            }
            return self._view(self._accounts[account_id])

    def update_account(self, account_id: int, **fields: Any) -> None:
        """Takes `name`, `role` and `isDisabled`. A rename leaves the login taken."""
        with self._lock:
            for name in ("name", "role", "isDisabled"):
                if fields.get(name) is not None:
                    self._accounts[account_id][name] = fields[name]

    def delete_account(self, account_id: int) -> None:
        with self._lock:
            for token in self.tokens(account_id):
                del self._tokens[token["id"]]
            del self._accounts[account_id]

    def tokens(self, account_id: int) -> list[Json]:
        with self._lock:
            return [token.view() for token in self._tokens.values() if token.account == account_id]

    def create_token(self, account_id: int, name: str, seconds_to_live: int = 0) -> str:
        return self._issue(account_id, name, seconds_to_live).key

    def delete_token(self, account_id: int, token_id: int) -> None:
        with self._lock:
            if token_id not in self._tokens or self._tokens[token_id].account != account_id:
                raise _typed(404, "ErrTokenNotFound", "service account token not found")
            del self._tokens[token_id]

    def whoami(self, key: str) -> Json | None:
        """The account that a token signs in as, if it works."""
        with self._lock:
            token = next((token for token in self._tokens.values() if token.key == key), None)
            if token is None or token.expired or self._accounts[token.account]["isDisabled"]:
                return None
            return self._view(self._accounts[token.account])

    def sign_in(self, key: str) -> Json | None:
        """Like `whoami`, but it counts as a use of the token, as every API call does."""
        with self._lock:
            if account := self.whoami(key):
                used = next(token for token in self._tokens.values() if token.key == key)
                used.last_used = _now().replace(microsecond=0)
            return account

    def _handle(self, request: Request) -> Response:
        try:
            with self._lock:
                return self._route(request)
        except RefusedError as refusal:
            return refusal.response

    def _route(self, request: Request) -> Response:
        caller = self.sign_in(request.headers.get("authorization", "").partition("Bearer ")[2])
        if caller is None:
            raise RefusedError(401, "Invalid API key", messageId="api-key.invalid", statusCode=401)
        match request.method, request.path.strip("/").split("/"):
            case "GET", ["api", "user"]:
                return Response.of(caller)
            case "GET", ["api", "org"]:
                return Response.of({"id": 1, "name": "Main Org."})
            case _, ["api", "serviceaccounts", *_] if caller["role"] != "Admin":
                raise RefusedError(403, "You'll need additional permissions to perform this action")
            case "GET", ["api", "serviceaccounts", "search"]:
                return self._search(request.query)
            case "POST", ["api", "serviceaccounts"]:
                body = _json_body(request, named=True)
                role, disabled = body.get("role") or "Viewer", bool(body.get("isDisabled"))
                return Response.of(self.create_account(body["name"], role, disabled), 201)
            case _, ["api", "serviceaccounts", account, *rest]:
                return self._route_account(request, self._find(account), rest)
        raise RefusedError(404, "Not found")

    def _route_account(self, request: Request, account: Json, rest: list[str]) -> Response:
        match request.method, rest:
            case "GET", []:
                return Response.of(self._view(account) | {"teams": []})
            case "PATCH", []:
                self.update_account(account["id"], **_json_body(request, named=False))
                updated = {"id": account["id"], "name": account["name"]}
                updated["serviceaccount"] = self._view(account)
                return Response.of({"message": "Service account updated", **updated})
            case "DELETE", []:
                self.delete_account(account["id"])
                return Response.of({"message": "Service account deleted"})
            case "GET", ["tokens"]:
                return Response.of(self.tokens(account["id"]))
            case "POST", ["tokens"]:
                body = _json_body(request, named=True)
                seconds = self._checked_lifetime(body.get("secondsToLive") or 0)
                if self._is_past_the_day_limit(seconds):
                    return Response(400, b"The expiration date input exceeds the limit")
                token = self._issue(account["id"], body["name"], seconds)
                return Response.of({"id": token.id, "name": token.name, "key": token.key})
            case "DELETE", ["tokens", token_id] if token_id.isdigit():
                self.delete_token(account["id"], int(token_id))
                return Response.of({"message": "Service account token deleted"})
        raise RefusedError(404, "Not found")

    def _search(self, query: dict[str, str]) -> Response:
        found = sorted(self.accounts(query.get("query", "")), key=lambda account: account["name"])
        if query.get("disabled") == "true":
            found = [account for account in found if account["isDisabled"]]
        size = min(int(query.get("perpage") or 1000), self.page_limit)
        page = max(int(query.get("page") or 1), 1)
        accounts = found[(page - 1) * size : page * size]
        return Response.of(
            {"totalCount": len(found), "serviceAccounts": accounts, "page": page, "perPage": size}
        )

    def _find(self, id_or_uid: str) -> Json:
        for account in self._accounts.values():
            if id_or_uid in (str(account["id"]), account["uid"]):
                return account
        raise _typed(404, "ErrNotFound", "service account not found")

    def _view(self, account: Json) -> Json:
        count = sum(token.account == account["id"] for token in self._tokens.values())
        return account | {"tokens": count}

    def _checked_lifetime(self, seconds: object) -> int:
        if not isinstance(seconds, int) or seconds < 0:
            raise _typed(400, "ErrInvalidInput", "invalid SecondsToLive value")
        if self.max_seconds_to_live is not None and not 0 < seconds <= self.max_seconds_to_live:
            raise RefusedError(
                400, "Number of seconds before expiration is out of the global limit"
            )
        return seconds

    def _is_past_the_day_limit(self, seconds: int) -> bool:
        days, now = self.token_expiration_day_limit, _now()
        last = (now + timedelta(seconds=seconds)).date()
        return days is not None and last > (now + timedelta(days=days)).date()

    def _issue(self, account_id: int, name: str, seconds: int) -> _Token:
        with self._lock:
            # Names are unique in the organisation, not in the account.
            if any(token.name == name for token in self._tokens.values()):
                raise _typed(400, "ErrTokenAlreadyExists", "token with given name already exists")
            created = _now().replace(microsecond=0)
            expiration = created + timedelta(seconds=seconds) if seconds else None
            key = f"glsa_{secrets.token_hex(16)}_{secrets.token_hex(4)}"
            token = _Token(next(self._ids), account_id, name, key, created, expiration)
            self._tokens[token.id] = token
            return token


def _json_body(request: Request, named: bool) -> Json:
    try:
        body = request.json()
    except ValueError:
        body = None
    is_json = request.headers.get("content-type", "").startswith("application/json")
    if not is_json or not isinstance(body, dict) or (named and not body.get("name")):
        raise RefusedError(400, "Bad request data")
    if len(body.get("name") or "") > 190:
        raise RefusedError(500, "Data too long for column 'name'")
    if body.get("role") not in (None, *_ROLES):
        raise _typed(400, "ErrInvalidRoleSpecified", "invalid role specified")
    return body


def _typed(status: int, name: str, message: str) -> RefusedError:
    return RefusedError(status, message, messageId=f"serviceaccounts.{name}", statusCode=status)


def _now() -> datetime:
    return datetime.now(UTC)


def _text(moment: datetime | None) -> str | None:
    return moment.isoformat().replace("+00:00", "Z") if moment else None
