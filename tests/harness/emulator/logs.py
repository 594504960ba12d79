"""All that a function wrote before it replied is in that invocation's log.

MiniStack waits a few milliseconds for the thread that reads the output, which a busy machine can
outlast. Here whoever wants the log empties the pipe first.
"""

import os
import selectors
import threading
from queue import Queue
from typing import IO, Any

from ministack.core import lambda_runtime

_reading = threading.Lock()


def _read(pipe: IO[bytes], chunks: Queue[bytes]) -> bool:
    """Takes what is in the pipe now. False once it has ended."""
    with _reading:
        os.set_blocking(pipe.fileno(), False)
        if chunk := pipe.read():
            chunks.put(chunk)
    return chunk != b""


def _follow(_: Any, pipe: IO[bytes], chunks: Queue[bytes]) -> None:
    with selectors.PollSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while _read(pipe, chunks):
            selector.select()


def _log(worker: Any, **_waits: float) -> str:
    chunks = worker._stderr_queue
    if process := worker._proc:
        _read(process.stdout, chunks)
    written = b"".join(chunks.get() for _ in range(chunks.qsize()))
    return written.decode(errors="replace").rstrip("\n")


# The queue holds chunks here, not lines, and a full one would block with the lock held.
lambda_runtime._PROVIDED_LOG_MAX_LINES = 0
_worker = lambda_runtime.ProvidedWorker
_worker._pump_output = _follow
_worker._drain_stderr = _worker._drain_stderr_bounded = _log
