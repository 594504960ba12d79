"""Finding the programs that tests run, and running them apart from the user's settings."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import requests

from harness.waiting import until

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
DEBUG = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"


class MissingToolError(Exception):
    """A program or an artefact is not there. The test is skipped, or fails in CI."""


def find(program: str) -> str:
    path = os.pathsep.join([str(TOOLS / "conda/bin"), os.environ["PATH"]])
    if found := shutil.which(program, path=path):
        return found
    raise MissingToolError(f"no {program}: put it on PATH, or install micromamba and run make")


def environment(home: Path, **variables: str) -> dict[str, str]:
    """An environment made from nothing, so no profile, kubeconfig, proxy or CA leaks in."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "TMPDIR": str(home),
        "LANG": "C.UTF-8",
        "AWS_EC2_METADATA_DISABLED": "true",
        "SAM_CLI_TELEMETRY": "0",
        "CHECKPOINT_DISABLE": "1",
        **variables,
    }


def run(
    command: Sequence[str | Path],
    env: Mapping[str, str],
    stdin: str,
    code: int | None,
    timeout: int,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, and check its exit code unless `code` is None."""
    done = subprocess.run(
        command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=timeout
    )
    if code is not None and done.returncode != code:
        raise AssertionError(f"exit {done.returncode}, not {code}:\n{done.stdout}{done.stderr}")
    return done


def as_root() -> list[str]:
    """What lets a command chroot or mount: nothing for root, and a user namespace for others."""
    if os.geteuid() == 0:
        return []
    prefix = ["unshare", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode != 0:
        raise MissingToolError("a node needs namespaces: allow `unshare --map-root-user`")
    return prefix


def free_port() -> int:
    """A port left in TIME_WAIT: a server can bind it, but no other worker is handed it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return int(listener.getsockname()[1])


def http_session(authority: Path | None = None) -> requests.Session:
    """A client that ignores the environment's proxies and CA bundles."""
    session = requests.Session()
    session.trust_env = False
    session.verify = str(authority) if authority else True
    return session


class Process:
    """A server in a process group of its own, with its output in `log`."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str], log: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._child.pid

    def is_running(self) -> bool:
        return self._child.poll() is None

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Wait for the server to answer, and stop it if it never does."""

        def probe() -> object:
            if not self.is_running():
                raise RuntimeError(f"{self.log.stem} exited:\n{self.log.read_text()[-3000:]}")
            try:
                return ready()
            except requests.RequestException:
                return None

        try:
            until(probe, f"{self.log.stem} to start; see {self.log}", timeout=180)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the server and its children at once: none has state worth saving."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
