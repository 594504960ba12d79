"""A cloud's own CLI, which is written in Python, in a home of its own."""

import subprocess
from pathlib import Path

from harness.tools import run

# A later release may call home in a way that no setting turns off. It gets no further than this.
GUARD = """\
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


class VendorCli:
    _home: Path
    _env: dict[str, str]

    def sh(self, script: str, code: int | None = 0) -> subprocess.CompletedProcess[str]:
        """As `... | sh` runs it."""
        done = run(["sh"], self._env, script, code, timeout=400, cwd=self._home)
        strayed = self._home / "strayed"
        assert not strayed.exists(), f"the CLI tried to reach {strayed.read_text().split()}"
        return done
