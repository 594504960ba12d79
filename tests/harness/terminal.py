"""The CLI as a person meets it: files on disk, and a terminal that asks."""

import os
import pty
import select
import signal
import termios
import uuid
from pathlib import Path
from typing import Self

import yaml

from harness.stack import Json, Stack
from harness.tools import DEBUG
from harness.waiting import until


def write(directory: Path, content: Json | bytes) -> Path:
    """Save a key file, or a manifest less its `version`, under a new name."""
    if isinstance(content, dict):
        content = yaml.safe_dump({"version": 1} | content, sort_keys=False).encode()
    path = directory / uuid.uuid4().hex
    path.write_bytes(content)
    return path


class Terminal:
    """Runs `keywell` on a pseudo-terminal. `screen` is all that it has shown."""

    def __init__(self, stack: Stack, *arguments: str | Path) -> None:
        self.screen = ""
        self._fd, theirs = pty.openpty()
        # A session leader that opens a terminal makes it its own, which /dev/tty needs.
        opening = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(theirs), os.O_RDWR, 0)
        copies = [(os.POSIX_SPAWN_DUP2, 0, fd) for fd in (1, 2)]
        self._pid: int | None = os.posix_spawn(
            DEBUG / "keywell",
            ["keywell", *map(str, arguments)],
            {**stack.env, "TERM": "xterm"},
            file_actions=[opening, *copies],
            setsid=True,
        )
        self._theirs = theirs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        os.close(self._fd)
        os.close(self._theirs)

    def wait_for(self, prompt: str) -> None:
        until(lambda: prompt in self._read(), f"the prompt {prompt!r}")

    def answer(self, prompt: str, text: str, *, hidden: bool = False) -> None:
        """Type a line once the prompt shows, and if `hidden`, once echo is off."""
        self.wait_for(prompt)
        if hidden:
            until(lambda: not termios.tcgetattr(self._theirs)[3] & termios.ECHO, "echo to be off")
        os.write(self._fd, f"{text}\n".encode())

    def exit_code(self) -> int:
        def ended() -> list[int] | None:
            pid, status = os.waitpid(self._pid or 0, os.WNOHANG)
            self._read()
            return [status] if pid else None

        [status] = until(ended, "keywell to exit")
        self._pid = None
        return os.waitstatus_to_exitcode(status)

    def _read(self) -> str:
        while select.select([self._fd], [], [], 0)[0]:
            self.screen += os.read(self._fd, 65536).decode(errors="replace")
        return self.screen
