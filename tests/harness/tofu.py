"""Real OpenTofu, with the AWS provider that `make` installs and no registry."""

import json
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.tools import TOOLS, MissingToolError, Process, find, run

PLUGINS = TOOLS / "conda/plugins"


class Tofu:
    """An initialised folder."""

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        self.directory, self._env, self._program = directory, env, find("tofu")
        self.run("init", f"-plugin-dir={PLUGINS}")

    def run(
        self, command: str, *options: str, env: Mapping[str, str] | None = None, code: int = 0
    ) -> subprocess.CompletedProcess[str]:
        arguments = [self._program, command, "-no-color", *options]
        variables = {**self._env, "TF_INPUT": "false", **(env or {})}
        return run(arguments, variables, "", code, timeout=400, cwd=self.directory)

    @property
    def state(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / "terraform.tfstate").read_text()))

    @property
    def outputs(self) -> dict[str, Any]:
        return {name: output["value"] for name, output in self.state["outputs"].items()}


@contextmanager
def running_provider(directory: Path, env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The variable that has OpenTofu use one process for `hashicorp/aws`.

    It would start several in each run, at seconds each. This one sees only `env`, and not a run's.
    """
    program = next(PLUGINS.glob("*/hashicorp/aws/*/*/terraform-provider-aws*"), None)
    if program is None:
        raise MissingToolError("no AWS provider for OpenTofu: install micromamba and run make")
    process = Process([program, "-debug"], env, directory / "provider.log")

    def announced() -> list[str]:
        return re.findall(r"TF_REATTACH_PROVIDERS='(.+)'", process.log.read_text())

    process.wait_until(announced)
    try:
        [address] = json.loads(announced()[0]).values()
        yield {"TF_REATTACH_PROVIDERS": json.dumps({"hashicorp/aws": address})}
    finally:
        process.stop()
