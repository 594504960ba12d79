"""Runs an issuer's life once to record its outside calls, then again with a fault at each.

A life is about a thousand calls, so each issuer takes faults in every phase, and many live at once
in one stack. S3 events are off: the driver invokes the stages in turn, as sweeps would. That keeps
the calls of a phase the same from one issuer to the next.
"""

from __future__ import annotations

import html
import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from fakes.server import Response
from harness.proxy import Call, Match
from harness.proxy_faults import Send
from harness.stack import STAGES, FunctionError
from harness.tokens import Key
from harness.waiting import until
from harness.workload import reads_s3
from safety.world import CLOUDS, DISCOVERY, KEY_SET, CloudWorld, Json, World, complaints, key_states

# `fail` and `lose-all` last for the rest of the invocation, so they outlast its retries. With
# `lose` the retry goes through, and meets the effect of its own first attempt.
MODES = ("fail", "lose", "kill", "lose-all")

_ROUNDS = 8
_PARTIES = ("iam", "tailscale", "vault")
_ALWAYS_ADDS = re.compile(r"Create|AddClientID|AttachRolePolicy|POST /tailnet/-/keys")
_CLOSED = "keywell-suspended-"
_NO_SUBJECT = 'assertion.sub.matches("^()$")'
# A closed subject, a marker, and the cut-off of a role's sessions unless it denies them all.
_OF_ONE_LIFE = re.compile(rf"(?<={_CLOSED})\w+|keywell-[0-9a-f]{{12}}|2\d\d\d-[\d-]+T[\d:.]+Z")


@dataclass(frozen=True)
class Point:
    """The nth call of one shape in a phase."""

    shape: str
    nth: int
    write: bool


@dataclass
class Case:
    point: Point
    mode: str
    struck: bool = False

    def __str__(self) -> str:
        return f"{self.mode} at {self.point.shape} #{self.point.nth + 1}"


@dataclass(frozen=True)
class Phase:
    name: str
    start: Callable[[Life], object]
    reached: Callable[[Json], bool] = lambda status: status["ready"]
    # How long after a round the next can have something to do.
    pause: float = 0


@dataclass
class Life:
    """One issuer on its way through the phases."""

    world: World
    issuer: str
    notes: Json = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    _kms_keys: set[str] = field(default_factory=set)
    _claims: set[str] = field(default_factory=set)

    def upload(self, name: str, body: bytes | str = b"") -> None:
        self.world.stack.upload(self.issuer, name, body)

    def run(self, phase: Phase, cases: Sequence[Case] = (), converge: bool = True) -> None:
        """Runs rounds until the phase is done and one writes nothing, or just until a fault."""
        self.calls = []
        phase.start(self)
        with self.world.proxy.inject("", self._note, issuer=self.issuer), ExitStack() as faults:
            armed = [self._arm(case, faults.enter_context(ExitStack())) for case in cases]
            for _ in range(_ROUNDS + len(cases)):
                first, errors = len(self.calls), []
                for stage in STAGES:
                    errors += self._invoke(stage)
                    if [disarm for disarm in armed if disarm()] and not converge:
                        return
                status = self.world.stack.status(self.issuer)
                quiet = not any(call.write or call.fault for call in self.calls[first:])
                if quiet and not errors and status and phase.reached(status):
                    return
                time.sleep(phase.pause)
        raise AssertionError(f"no convergence: {errors} {status and complaints(status)}")

    def points(self) -> Iterator[Point]:
        seen: Counter[str] = Counter()
        for call in self.calls:
            shape = self._shape(call)
            yield Point(shape, seen[shape], call.write)
            seen[shape] += 1

    def outcome(self) -> Json:
        """What exists now, in a form that is the same for every issuer. Checks that it agrees."""
        world, issuer = self.world, self.issuer
        status, renamed = world.status(issuer), f"/{world.stack.name}-extra/{issuer}"
        parameters = world.stack.parameters(issuer) | world.stack.parameters(renamed)
        states = key_states(status)
        assert world.served(issuer) == {k for k, state in states.items() if state != "revoked"}
        client_ids = {
            value
            for name, value in parameters.items()
            if re.search(r"(?<!/entra/)client-id$", name)
        }
        assert client_ids == {found["id"] for found in world.identities(issuer)}
        for name, value in parameters.items():
            is_token = name.endswith("/token") and "suspensions" not in status
            assert not is_token or world.grafana.whoami(value), "a dead token"
        keys = (world.aws.kms.describe_key(KeyId=key)["KeyMetadata"] for key in self._kms_keys)
        outcome = world.inventory(issuer) | {
            "parameters": sorted(parameters),
            "keys": sorted(states.values()),
            "paid keys": sum(key["KeyState"] != "PendingDeletion" for key in keys),
            "inputs": len(world.stack.objects(f"input/{issuer}/")),
        }
        if "expireAfter" in status:
            outcome["key files"] = len(world.versions(f"input/{issuer}/keys/"))
        if "stolen" in self.notes:
            key, (session, token) = self.notes["key"], self.notes["stolen"]
            accepting = world.accepting(issuer, key) | world.accepting(issuer, key, "boards")
            outcome["accepting"] = sorted(accepting)
            outcome["stolen"] = [reads_s3(session), world.vault.is_live(token)]
        if status["lifecycle"] == "destroyed":
            outcome["claims"] = sum(world.stack.read(key) is not None for key in self._claims)
        return self._general(outcome)

    def _general(self, outcome: Json) -> Json:
        text = _OF_ONE_LIFE.sub("*", json.dumps(outcome))
        return dict(json.loads(text.replace(self.issuer, "{issuer}")))

    def _invoke(self, stage: str) -> list[FunctionError]:
        first, errors = len(self.calls), []
        try:
            self.world.stack.invoke(stage, {"issuer": self.issuer})
        except FunctionError as error:
            errors.append(error)
        calls = self.calls[first:]
        # A killed function's last calls land within its lease, which the driver cuts short.
        until(lambda: all(call.ended for call in calls), "calls in flight", interval=0.01)
        check_trust_follows_a_fetch(calls)
        if any(self._is_withdrawal(call) for call in calls):
            assert self.world.trust(self.issuer) == {}, "the documents went before the trust"
        return errors

    def _is_withdrawal(self, call: Call) -> bool:
        return call.operation == "DeleteObject" and self.world.stack.public_bucket in call.target

    def _note(self, call: Call, send: Send) -> Response | None:
        self.calls.append(call)
        response = send()
        if call.response and call.status == 200 and call.operation == "CreateKey":
            self._kms_keys.add(call.response.json()["KeyMetadata"]["KeyId"])
        if response and response.status == 200 and call.operation == "ListKeys":
            # The other lives' keys would make each search longer than the one before.
            keys = [key for key in response.json()["Keys"] if key["KeyId"] in self._kms_keys]
            response.body = json.dumps({"Keys": keys, "Truncated": False}).encode()
        if call.operation == "PutObject" and "/claims/" in call.target:
            self._claims.add(call.target.split("/", 2)[2])
        return response

    def _arm(self, case: Case, in_force: ExitStack) -> Callable[[], bool]:
        """Sets the fault. The function returned lifts it if it has just struck, and says so."""
        proxy = self.world.proxy
        match: Match = {
            "issuer": self.issuer,
            "where": lambda call: self._shape(call) == case.point.shape,
            "skip": case.point.nth,
            "times": 1 if case.mode in ("lose", "kill") else None,
        }
        rule = proxy.kill if case.mode == "kill" else proxy.lose
        fault = in_force.enter_context(
            proxy.fail(**match) if case.mode == "fail" else rule(**match)
        )

        def disarm() -> bool:
            if case.struck or not fault.hits:
                return False
            case.struck = True
            in_force.close()
            # Any other lease that is left behind is a defect.
            if case.mode == "kill" or "/leases/" in case.point.shape:
                self.world.expire_leases(self.issuer)
            return True

        return disarm

    def _shape(self, call: Call) -> str:
        target = call.target if call.service in ("s3", "public", "ssm") else ""
        target = re.sub(r"^/[\w-]+-(control|public)-[\w-]+", r"\1", target)
        target = re.sub(r"[\w-]{32,}", "*", target).replace(self.issuer, "{issuer}")
        return f"{call.function} {call.service} {call.operation} {target}".strip()


@dataclass
class CloudLife(Life):
    """One at Google and Entra. `workloads` has each identity's present service account."""

    world: CloudWorld
    key: Key = field(default_factory=Key.rsa)
    workloads: dict[str, str] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)

    def parent(self, name: str, add: Callable[[str], str]) -> str:
        """A managed identity or an application that no other life writes to."""
        if name not in self.parents:
            self.parents[name] = add(f"{self.issuer}-{name}")
        return self.parents[name]

    def outcome(self) -> Json:
        world = self.world
        admitted = {
            name: found
            for name, account in self.workloads.items()
            if (found := world.admitted_as(self.issuer, self.key, name, account))
        }
        parents = self.parents.items()
        holding = [name for name, it in parents for _ in world.entra.parent(it).credentials]
        outcome = super().outcome() | {"admitted": admitted, "parents": sorted(holding)}
        # Without their hashes, an identity's two attributes have one name, and either may show.
        # The members tell their service accounts apart.
        text = re.sub(r'(?<=,\\")ISSUER-\w+@', "*@", json.dumps(outcome))
        return self._general(json.loads(text))

    def _note(self, call: Call, send: Send) -> Response | None:
        response = super()._note(call, send)
        if response and response.status == 200 and call.operation == "GET /workloadIdentityPools":
            # As with KMS keys: each of the other lives' pools would add to the pages.
            own = re.compile(rf".*/workloadIdentityPools/kw-{self.issuer}-\w+")
            stored = self.world.google.pools.stored.copy()
            pools = [pool for name, pool in stored.items() if own.fullmatch(name)]
            if call.request.query.get("showDeleted") != "true":
                pools = [pool for pool in pools if pool["state"] == "ACTIVE"]
            response.body = json.dumps({"workloadIdentityPools": pools}).encode()
        return response


def check_trust_follows_a_fetch(calls: Sequence[Call]) -> None:
    """Within one invocation, each call that adds trust comes after both documents were served."""
    for call in adding_trust(calls):
        served = [
            earlier.target
            for earlier in calls
            if earlier.service == "public" and earlier.status == 200 and not earlier.fault
            if earlier.ended and earlier.ended <= call.started
        ]
        for document in (DISCOVERY, KEY_SET):
            assert any(target.endswith(document) for target in served), f"unchecked trust: {call}"


def adding_trust(calls: Sequence[Call]) -> Iterator[Call]:
    """The creates, and each update that grants more than its object did when it was last seen.

    An update that only narrows is the same operation, and rightly waits for no fetch.
    """
    known: dict[str, set[str]] = {}
    seen: set[str] = set()
    for call in calls:
        if call.service in _PARTIES and _ALWAYS_ADDS.match(call.operation):
            yield call
        elif call.service in CLOUDS:
            granted = _cloud_grants(call)
            if call.write and (granted - seen or _opens_at_google(call)):
                yield call
            if call.status in (200, 201, 204):
                seen |= granted
        elif (grants := _grants(call)) is not None:
            name = f"{call.target} {call.request.form.get('PolicyName', '')}"
            before = known.get(name, set())
            if call.write and not all(any(fnmatchcase(g, old) for old in before) for g in grants):
                yield call
            if call.status in (200, 204):
                known[name] = grants


def _grants(call: Call) -> set[str] | None:
    """What an object lets in and allows, as a call reads or writes it. `*` is a wildcard."""
    reply = call.response.body.decode() if call.response and call.status == 200 else ""
    if call.service not in _PARTIES or not (call.write or reply):
        return None
    match call.operation:
        case (
            "PUT /tailnet/-/keys/{id}"
            | "POST /auth/{mount}/role/{name}"
            | "POST /auth/{mount}/config"
        ):
            return _members(call.request.json())
        case "GET /tailnet/-/keys/{id}":
            return _members(json.loads(reply))
        case "GET /auth/{mount}/role/{name}" | "GET /auth/{mount}/config":
            return _members(json.loads(reply)["data"])
        case "UpdateAssumeRolePolicy" | "PutRolePolicy":
            return _allowed(call.request.form["PolicyDocument"])
        case "GetRole" | "GetRolePolicy":
            document = re.split(r"</?\w*PolicyDocument>", reply)[1]
            return _allowed(unquote(html.unescape(document)))
    return None


def _opens_at_google(call: Call) -> bool:
    """Whether a write makes a pool or a provider, brings it back or enables it."""
    if "/workloadIdentityPools" not in call.operation:
        return False
    enables = "disabled" in call.request.query.get("updateMask", "")
    return call.operation.startswith("POST") or (
        enables and not call.request.json().get("disabled")
    )


def _cloud_grants(call: Call) -> set[str]:
    """The attributes, members and credentials that a call reads or writes."""
    reply = call.response.body if call.response and call.status == 200 else b""
    body = json.loads((call.request.body if call.write else reply) or "{}")
    place = re.split(
        r":\w+IamPolicy|/federatedidentitycredentials", call.target.lower(), flags=re.I
    )[0]
    grants = set()
    for each in body.get("workloadIdentityPoolProviders") or body.get("value") or [body]:
        each = each.get("properties") or each.get("policy") or each
        mapping = each.get("attributeMapping", {})
        grants |= {f"{name} {test}" for name, test in mapping.items() if _NO_SUBJECT not in test}
        for binding in each.get("bindings", []):
            grants |= {f"{place} {binding['role']} {member}" for member in binding["members"]}
        if not each.get("subject", _CLOSED).startswith(_CLOSED):
            grants.add(f"{place} {each['subject']} {each.get('issuer')} {each.get('audiences')}")
    return grants


def _members(settings: Json) -> set[str]:
    """Of a Tailscale identity, or a Vault role or mount."""
    subject = settings.get("subject") or settings.get("bound_subject")
    subject = subject or (settings.get("bound_claims") or {}).get("sub") or "*"
    granting = ["scopes", "tags", "issuer", "audience"]
    granting += ["token_policies", "bound_audiences", "oidc_discovery_url"]
    grants = {f"{name} {value}" for name in granting for value in _each(settings.get(name))}
    grants |= {f"from {value}" for value in settings.get("token_bound_cidrs") or ["*"]}
    # Nobody knows a closed identity's subject.
    return grants | {f"subject {it}" for it in _each(subject) if not it.startswith(_CLOSED)}


def _allowed(policy: str) -> set[str]:
    grants = set()
    for statement in _each(json.loads(policy)["Statement"]):
        if statement["Effect"] == "Allow":
            resources = _each(statement.get("Resource", "*"))
            grants |= {f"{a} on {r}" for a in _each(statement["Action"]) for r in resources}
            for tests in statement.get("Condition", {}).values():
                grants |= {f"{key} {v}" for key, values in tests.items() for v in _each(values)}
    return grants


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
