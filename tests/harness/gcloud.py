"""Google's `gcloud`, signed in to the fake as the projects' owner, and kept on loopback."""

import subprocess
from pathlib import Path

from fakes.google import Google
from fakes.google_api import SERVICES
from harness.tools import TOOLS, MissingToolError, environment, run

_BIN = TOOLS / "gcloud/bin"

# A later `gcloud` may call home in a way that no setting turns off. It gets no further than this.
_GUARD = """\
import os, sys

def stay(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host != "127.0.0.1":
            with open(os.environ["HOME"] + "/strayed", "a") as log:
                print(host, file=log)
            raise OSError(f"{host} is not loopback")

sys.addaudithook(stay)
"""


class Gcloud:
    def __init__(self, google: Google, home: Path) -> None:
        if not (_BIN / "gcloud").exists():
            raise MissingToolError("no gcloud: run `make .tools/gcloud/installed`")
        home.mkdir()
        (home / "sitecustomize.py").write_text(_GUARD)
        # Its cached answer to whether this is a VM of Google's, which spares a look for metadata.
        (home / "gce").write_text("False")
        settings = {
            "CONFIG": str(home),
            "PYTHON": str(_BIN / "python"),
            "PYTHON_SITEPACKAGES": "1",
            "AUTH_ACCESS_TOKEN": google.owner_token,
            "CORE_CUSTOM_CA_CERTS_FILE": str(google.authority.path),
            "CORE_CHECK_GCE_METADATA": "false",
            "CORE_DISABLE_USAGE_REPORTING": "true",
            "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "SURVEY_DISABLE_PROMPTS": "true",
        }
        for service in SERVICES:
            settings[f"API_ENDPOINT_OVERRIDES_{service.upper()}"] = f"{google.url}/{service}/"
        variables = {f"CLOUDSDK_{name}": value for name, value in settings.items()}
        self._home, self._env = home, environment(home, PYTHONPATH=str(home), **variables)
        self._env["PATH"] = f"{_BIN}:{self._env['PATH']}"

    def sh(self, script: str, code: int | None = 0) -> subprocess.CompletedProcess[str]:
        """As `... | sh` runs it."""
        done = run(["sh"], self._env, script, code, timeout=400, cwd=self._home)
        strayed = self._home / "strayed"
        assert not strayed.exists(), f"gcloud tried to reach {strayed.read_text().split()}"
        return done
