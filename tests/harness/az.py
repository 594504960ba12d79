"""Microsoft's `az`, signed in to the fake of Entra as an administrator, and kept on loopback."""

import json
import re
import secrets
import shlex
from pathlib import Path

from fakes.entra import Entra
from fakes.entra_tenant import APP_ROLES, Assignment
from harness.tools import ROOT, TOOLS, MissingToolError, environment
from harness.vendor_cli import GUARD, VendorCli

_SETTINGS = """\
[cloud]
name = Fake
[core]
collect_telemetry = false
error_recommendation = off
instance_discovery = false
survey_message = false
[auto-upgrade]
enable = false
[extension]
use_dynamic_install = no
"""

_LAUNCHER = f"""{GUARD}
import runpy
runpy.run_module("azure.cli", run_name="__main__", alter_sys=True)
"""


class Az(VendorCli):
    def __init__(self, entra: Entra, home: Path) -> None:
        if not (TOOLS / "az/installed").exists():
            raise MissingToolError("no az: run `make vendors`")
        self._home = home
        self._configure(entra)
        self._env = environment(
            home, AZURE_CONFIG_DIR=str(home), REQUESTS_CA_BUNDLE=str(entra.authority.path)
        )
        self._env["PATH"] = f"{home / 'bin'}:{self._env['PATH']}"

        tenant = entra.tenant
        admin = tenant.add_application("administrator")
        admin.secret, admin.app_roles = secrets.token_hex(16), set(APP_ROLES.values())
        scope = f"/subscriptions/{tenant.subscription}"
        tenant.assignments.append(Assignment(str(admin.principal_id), "Owner", scope))
        self.sh(
            f"az login --service-principal -t {tenant.id} -u {admin.client_id} -p {admin.secret}"
        )

    def _configure(self, entra: Entra) -> None:
        endpoints = {
            "active_directory": entra.url,
            "active_directory_resource_id": f"{entra.management_url}/",
            "resource_manager": f"{entra.management_url}/",
            "microsoft_graph_resource_id": f"{entra.graph_url}/",
        }
        cloud = "".join(f"endpoint_{name} = {url}\n" for name, url in endpoints.items())
        # With no record of its own version, it asks Microsoft for the latest. That has no setting.
        pins = (ROOT / "tests/requirements/az.txt").read_text()
        [version] = re.findall(r"^azure-cli-core==(\S+)", pins, re.MULTILINE)
        command = shlex.join([str(TOOLS / "az/bin/python"), "-c", _LAUNCHER])
        files = {
            "config": _SETTINGS,
            "clouds.config": f"[Fake]\n{cloud}",
            "versionCheck.json": json.dumps({"versions": {"core": {"local": version}}}),
            "bin/az": f'#!/bin/sh\nexec {command} "$@"\n',
        }
        (self._home / "bin").mkdir(parents=True)
        for name, text in files.items():
            (self._home / name).write_text(text)
        (self._home / "bin/az").chmod(0o755)
