"""Google's `gcloud`, signed in to the fake as the projects' owner, and kept on loopback."""

from pathlib import Path

from fakes.google import Google
from fakes.google_api import SERVICES
from harness.tools import TOOLS, MissingToolError, environment
from harness.vendor_cli import GUARD, VendorCli

_BIN = TOOLS / "gcloud/bin"


class Gcloud(VendorCli):
    def __init__(self, google: Google, home: Path) -> None:
        if not (_BIN / "gcloud").exists():
            raise MissingToolError("no gcloud: run `make vendors`")
        home.mkdir()
        (home / "sitecustomize.py").write_text(GUARD)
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
