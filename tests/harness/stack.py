"""A deployed keywell stack, driven from outside as a user would drive it."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from harness.tools import DEBUG, run
from harness.waiting import until

if TYPE_CHECKING:
    from harness.cloud import Cloud

Json = dict[str, Any]
STAGES = ("rotate", "publish", "register")


class FunctionError(Exception):
    """An invocation ended in a function error."""


class Stack:
    def __init__(self, cloud: Cloud, name: str) -> None:
        self.cloud, self.name, self.aws = cloud, name, cloud.aws
        described = self.aws.cloudformation.describe_stacks(StackName=name)["Stacks"][0]
        self.outputs = {out["OutputKey"]: out["OutputValue"] for out in described["Outputs"]}
        self.control_bucket = self.outputs["ControlBucket"]
        self.public_bucket = self.outputs["PublicBucket"]
        self.env = cloud.env | {"KEYWELL_STACK": name}

    def apply(self, manifest: Json | str, keys: bytes | None = None, *, ready: bool = True) -> Json:
        """Upload keys and a manifest, and return the status once all stages have run."""
        if isinstance(manifest, dict):
            manifest = yaml.safe_dump({"version": 1} | manifest, sort_keys=False)
        issuer = yaml.safe_load(manifest)["name"]
        uploads: list[tuple[str, bytes | str]] = [("manifest.yaml", manifest)]
        if keys is not None:
            # After a teardown, keys that come before the manifest are deleted.
            was_destroyed = (self.status(issuer) or {}).get("lifecycle") == "destroyed"
            uploads.insert(1 if was_destroyed else 0, ("keys/cluster", keys))
        for name, body in uploads:
            self.upload(issuer, name, body)
        self.settle()
        status = self.status(issuer)
        if status is None or (ready and not status["ready"]):
            raise AssertionError(f"{issuer} is not ready: {self.explain(issuer)}")
        return status

    def upload(self, issuer: str, name: str, body: bytes | str = b"") -> str:
        """Write `input/<issuer>/<name>`, and return its version ID without waiting."""
        key = f"input/{issuer}/{name}"
        return self.aws.s3.put_object(Bucket=self.control_bucket, Key=key, Body=body)["VersionId"]

    def remove(self, issuer: str, name: str) -> None:
        self.aws.s3.delete_object(Bucket=self.control_bucket, Key=f"input/{issuer}/{name}")

    def connect(self, name: str, connection: Mapping[str, Any], kind: str = "connections") -> None:
        """Store a party's connection, or with `kind="key-sources"` a cluster's."""
        self.aws.ssm.put_parameter(
            Name=f"/{self.name}/{kind}/{name}",
            Value=json.dumps(connection),
            Type="SecureString",
            Overwrite=True,
        )

    def invoke(self, function: str, event: object = None) -> Any:
        """Invoke one function, by default as a sweep, and return its reply."""
        reply = self.aws.lambda_.invoke(
            FunctionName=self.outputs[f"{function.title()}Function"],
            Payload=json.dumps({} if event is None else event),
        )
        payload = json.loads(reply["Payload"].read() or "null")
        if "FunctionError" in reply:
            raise FunctionError(payload)
        return payload

    def sweep(self, issuer: str | None = None) -> dict[str, Json]:
        """Run each stage in turn, over one issuer or all, and return their replies."""
        replies = {}
        for stage in STAGES:
            replies[stage] = self.invoke(stage, {"issuer": issuer} if issuer else {})
            self.settle()
        return replies

    def tick(self, issuer: str) -> Json:
        """One scheduled run of `rotate`, and whatever its events set off. Returns the status."""
        self.invoke("rotate", {"issuer": issuer})
        self.settle()
        return self.status(issuer) or {}

    def restart(self, function: str, timeout: int | None = None) -> None:
        """End a function's warm processes, and their caches with them."""
        name = self.outputs[f"{function.title()}Function"]
        timeout = (
            timeout or self.aws.lambda_.get_function_configuration(FunctionName=name)["Timeout"]
        )
        self.aws.lambda_.update_function_configuration(FunctionName=name, Timeout=timeout)

    def settle(self) -> None:
        self.cloud.settle()

    def wait(
        self,
        issuer: str,
        holds: Callable[[Json], object] = lambda status: status["ready"],
        timeout: float = 90,
    ) -> Json:
        """Sweep one issuer, as the schedule would, until its status satisfies `holds`."""

        def probe() -> Json | None:
            self.settle()
            status = self.status(issuer)
            if status and holds(status):
                return status
            self.sweep(issuer)
            return None

        try:
            return until(probe, f"the status of {issuer}", timeout, interval=0.2)
        except TimeoutError as error:
            raise AssertionError(f"{error}: {self.explain(issuer)}") from None

    def destroy(self, issuer: str) -> Json:
        """Tear an issuer down, and return its last status."""
        self.upload(issuer, "destroy", self.wait(issuer, bool)["uid"])
        return self.wait(issuer, lambda status: status["lifecycle"] == "destroyed")

    @contextmanager
    def events_paused(self) -> Iterator[None]:
        """Drop S3 events, so that a test invokes each stage itself."""
        s3, bucket = self.aws.s3, self.control_bucket
        triggers: Any = s3.get_bucket_notification_configuration(Bucket=bucket)
        del triggers["ResponseMetadata"]
        s3.put_bucket_notification_configuration(Bucket=bucket, NotificationConfiguration={})
        try:
            yield
        finally:
            s3.put_bucket_notification_configuration(
                Bucket=bucket, NotificationConfiguration=triggers
            )

    def cli(
        self,
        *arguments: str | Path,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        code: int | None = 0,
    ) -> subprocess.CompletedProcess[str]:
        """Run `keywell`, and check its exit code unless `code` is None."""
        command: list[str | Path] = [DEBUG / "keywell", *arguments]
        env = {**self.env, **(env or {})}
        return run(command, env, stdin, code, timeout=300, cwd=self.cloud.directory)

    def resources(self) -> dict[str, Json]:
        """CloudFormation's resources by logical ID, with those of the nested stacks."""
        found: dict[str, Json] = {}
        stacks = [self.name]
        for stack in stacks:
            reply = self.aws.cloudformation.describe_stack_resources(StackName=stack)
            for each in reply["StackResources"]:
                found[each["LogicalResourceId"]] = dict(each)
                if each["ResourceType"] == "AWS::CloudFormation::Stack":
                    stacks.append(each["PhysicalResourceId"])
        return found

    def blocks(self, bucket: str | None = None) -> set[str]:
        """The settings of Block Public Access that are on, by default for the public bucket."""
        reply = self.aws.s3.get_public_access_block(Bucket=bucket or self.public_bucket)
        return {name for name, on in reply["PublicAccessBlockConfiguration"].items() if on}

    def url(self, path: str) -> str:
        return f"{self.outputs['BaseUrl']}/{path}"

    def served_keys(self, path: str) -> list[Json] | None:
        """The keys that an anonymous verifier finds through discovery."""
        get = self.cloud.http.get
        discovery = get(f"{self.url(path)}/.well-known/openid-configuration")
        if discovery.ok and (keys := get(discovery.json()["jwks_uri"])).ok:
            return list(keys.json()["keys"])
        return None

    def status(self, issuer: str) -> Json | None:
        body = self.read(f"status/{issuer}.json")
        return None if body is None else dict(json.loads(body))

    def read(self, key: str, bucket: str | None = None) -> bytes | None:
        """An object, by default of the control bucket."""
        try:
            found = self.aws.s3.get_object(Bucket=bucket or self.control_bucket, Key=key)
        except self.aws.s3.exceptions.NoSuchKey:
            return None
        return found["Body"].read()

    def objects(self, prefix: str = "", bucket: str | None = None) -> list[str]:
        pages = self.aws.s3.get_paginator("list_objects_v2").paginate(
            Bucket=bucket or self.control_bucket, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def parameters(self, path: str) -> dict[str, str]:
        """Values by relative name: under an absolute SSM path, or under an issuer's by its name."""
        path = path if path.startswith("/") else f"/{self.name}/issuers/{path}"
        pages = self.aws.ssm.get_paginator("get_parameters_by_path").paginate(
            Path=path, Recursive=True, WithDecryption=True
        )
        found = [parameter for page in pages for parameter in page["Parameters"]]
        return {item["Name"].removeprefix(f"{path}/"): item["Value"] for item in found}

    def log_lines(self, function: str) -> list[str]:
        pages = self.aws.logs.get_paginator("filter_log_events").paginate(
            logGroupName=f"/aws/lambda/{self.name}-{function}"
        )
        messages = [event["message"] for page in pages for event in page["events"]]
        return "\n".join(messages).splitlines()

    def logs(self, function: str) -> list[Json]:
        """The JSON records that a function has logged, metrics included."""
        return [json.loads(line) for line in self.log_lines(function) if line.startswith("{")]

    def explain(self, issuer: str) -> str:
        """The status, and each stage's last words on the issuer, for a failure message."""
        report = [json.dumps(self.status(issuer), indent=1)]
        for stage in STAGES:
            lines = [line for line in self.log_lines(stage) if issuer in line or "ERROR" in line]
            report += [f"{stage}: {line}" for line in lines[-5:]]
        return "\n".join(report)


def condition(status: Json, kind: str) -> Json:
    """One of Accepted, KeysReady, Published and Registered."""
    return next(dict(found) for found in status["conditions"] if found["type"] == kind)
