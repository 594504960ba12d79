"""Deploys a template that needs no packaging."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.aws import Clients
from harness.waiting import until


def deploy_plain(
    aws: Clients, name: str, template: Path, parameters: Mapping[str, str], *, update: bool
) -> dict[str, str]:
    """Create the stack or update it, and return its outputs."""
    cloudformation = aws.cloudformation
    send: Any = cloudformation.update_stack if update else cloudformation.create_stack
    send(
        StackName=name,
        TemplateBody=template.read_text(),
        Capabilities=["CAPABILITY_NAMED_IAM"],
        Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in parameters.items()],
    )

    def finished() -> Any:
        (stack,) = cloudformation.describe_stacks(StackName=name)["Stacks"]
        return None if stack["StackStatus"].endswith("IN_PROGRESS") else stack

    stack = until(finished, f"the stack {name}")
    if stack["StackStatus"] not in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
        events = cloudformation.describe_stack_events(StackName=name)
        raise RuntimeError([it for it in events["StackEvents"] if "FAIL" in str(it)])
    return {it["OutputKey"]: it["OutputValue"] for it in stack.get("Outputs", [])}
