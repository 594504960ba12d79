"""A second opinion on deployed policies, from an IAM evaluator that is not the emulator's.

It knows every action's resources and condition keys, so it also judges calls that the emulator
lacks. It cannot judge a web identity's trust policy.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.aws import REGION, Clients, policy
from harness.tools import TOOLS, MissingToolError, environment, find, run

Json = dict[str, Any]

INSTALLED = TOOLS / "evaluator"
EVERYTHING: Json = json.loads(policy({"Effect": "Allow", "Action": "*", "Resource": "*"}))


@dataclass(frozen=True)
class Request:
    """One action on one resource, which is in the caller's account unless `account` says so."""

    action: str
    resource: str = "*"
    context: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    resource_policy: Json | None = None
    account: str | None = None


Requests = Mapping[str, Request]


@dataclass(frozen=True)
class Role:
    arn: str
    policies: Mapping[str, Json]
    boundary: Json | None = None
    trust: Json | None = None

    @staticmethod
    def read(aws: Clients, name_or_arn: str) -> Role:
        """The role as IAM has it now."""
        iam, name = aws.iam, name_or_arn.rpartition("/")[2]
        role: Any = iam.get_role(RoleName=name)["Role"]
        policies: dict[str, Any] = {
            inline: iam.get_role_policy(RoleName=name, PolicyName=inline)["PolicyDocument"]
            for inline in iam.list_role_policies(RoleName=name)["PolicyNames"]
        }
        for attached in iam.list_attached_role_policies(RoleName=name)["AttachedPolicies"]:
            policies[attached["PolicyArn"]] = managed_policy(aws, attached["PolicyArn"])
        arn = role.get("PermissionsBoundary", {}).get("PermissionsBoundaryArn")
        boundary = managed_policy(aws, arn) if arn else None
        return Role(role["Arn"], policies, boundary, role["AssumeRolePolicyDocument"])

    @staticmethod
    def administrator(account: str, name: str = "administrator") -> Role:
        return Role(f"arn:aws:iam::{account}:role/{name}", {"everything": EVERYTHING})

    @property
    def account(self) -> str:
        return self.arn.split(":")[4]

    def allowed(self, requests: Requests) -> set[str]:
        """The names of the requests that this role may make."""
        verdicts = _judge({name: self._simulation(it) for name, it in requests.items()})
        return {name for name, verdict in verdicts.items() if verdict == "Allowed"}

    def denied(self, requests: Requests) -> set[str]:
        return set(requests) - self.allowed(requests)

    def not_denied(self, requests: Requests) -> set[str]:
        """As `allowed`, but a request that even an administrator is denied proves nothing."""
        if futile := Role.administrator(self.account).denied(requests):
            raise AssertionError(f"an administrator is denied these too: {sorted(futile)}")
        return self.allowed(requests)

    def _simulation(self, request: Request) -> Json:
        caller = {"aws:PrincipalArn": self.arn, "aws:PrincipalAccount": self.account}
        owner = request.account or self.account
        return {
            "request": {
                "principal": self.arn,
                "action": request.action,
                "resource": {"resource": request.resource, "accountId": owner},
                "contextVariables": {**caller, **request.context},
            },
            "identityPolicies": [{"name": k, "policy": v} for k, v in self.policies.items()],
            "permissionBoundaryPolicies": (
                [{"name": "boundary", "policy": self.boundary}] if self.boundary else []
            ),
            "resourcePolicy": request.resource_policy,
            "serviceControlPolicies": [],
            "resourceControlPolicies": [],
        }


def managed_policy(aws: Clients, arn: str) -> Json:
    version = aws.iam.get_policy(PolicyArn=arn)["Policy"]["DefaultVersionId"]
    found: Any = aws.iam.get_policy_version(PolicyArn=arn, VersionId=version)
    return dict(found["PolicyVersion"]["Document"])


def tagged(tags: Mapping[str, str], kind: str = "Resource") -> dict[str, str]:
    """The context of a resource that has these tags, or with "Request" of a call that sets them."""
    return {f"aws:{kind}Tag/{key}": value for key, value in tags.items()}


def change_records(zone: str, *records: str) -> Request:
    """One batch of records, each like `A www.example.com`."""
    action = "route53:ChangeResourceRecordSets"
    types, names = zip(*(record.split() for record in records), strict=True)
    context = {f"{action}RecordTypes": types, f"{action}NormalizedRecordNames": names}
    arn = f"arn:aws:route53:::hostedzone/{zone}"
    return Request(action, arn, context | {f"{action}Actions": ("UPSERT",)})


def use_key(action: str, account: str, **context: str) -> Request:
    """A call on a customer's KMS key, whose policy leaves everything to IAM."""
    root = {"AWS": f"arn:aws:iam::{account}:root"}
    open_ = policy({"Effect": "Allow", "Principal": root, "Action": "kms:*", "Resource": "*"})
    arn = f"arn:aws:kms:{REGION}:{account}:key/1234abcd-12ab-34cd-56ef-1234567890ab"
    return Request(action, arn, context, json.loads(open_))


def decrypt(arn: str, key: Request | None = None) -> Request:
    """What SSM or Secrets Manager asks of KMS when the caller reads the secret `arn`."""
    _, _, service, region, account, *_ = arn.split(":")
    name = {"ssm": "PARAMETER_ARN", "secretsmanager": "SecretARN"}[service]
    key = key or use_key("kms:Decrypt", account)
    context: dict[str, str | Sequence[str]] = {
        "kms:ViaService": f"{service}.{region}.amazonaws.com",
        "kms:EncryptionContextKeys": [name],
        f"kms:EncryptionContext:{name}": arn,
    }
    return replace(key, action="kms:Decrypt", context={**key.context, **context})


def _judge(simulations: Mapping[str, Json]) -> dict[str, str]:
    if not (INSTALLED / "installed").exists():
        raise MissingToolError("no IAM evaluator: install npm, and run `make evaluator`")
    command = [find("node"), str(Path(__file__).with_suffix(".cjs"))]
    env = environment(INSTALLED, NODE_PATH=str(INSTALLED / "node_modules"))
    done = run(command, env, json.dumps(list(simulations.values())), 0, timeout=120)
    replies = dict(zip(simulations, json.loads(done.stdout), strict=True))
    if faults := {name: reply["fault"] for name, reply in replies.items() if "fault" in reply}:
        raise AssertionError(f"the evaluator cannot judge these: {json.dumps(faults, indent=1)}")
    return {name: reply["verdict"] for name, reply in replies.items()}
