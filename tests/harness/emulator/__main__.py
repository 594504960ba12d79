"""Serves the corrected emulator, and two paths of the harness's own.

`/_busy` tells how much work is in flight, once that is none or a second has passed. `/_account`
takes the account's quota and guardrails.
"""

import asyncio
import gc
import json
import os
import resource
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import uvicorn
from ministack import app

from . import authorization, functions, identity, logs, public_access, resources, secrets, speed  # noqa: F401
from .patching import account


async def serve(scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
    if scope.get("path") == "/_account":
        account.update(json.loads(unquote(scope["query_string"])))
        body = b""
    elif scope.get("path") == "/_busy":
        deadline = time.monotonic() + 1
        while (busy := functions.busy()) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        body = str(busy).encode()
    else:
        await app.app(scope, receive, send)
        return
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": body})


# Each warm function holds several files open.
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_240), most))
gc.set_threshold(50_000)
# MiniStack's own server, Hypercorn, takes as long over a request as the emulation does.
uvicorn.run(
    serve,
    host="127.0.0.1",
    port=int(os.environ["GATEWAY_PORT"]),
    timeout_keep_alive=3600,
    access_log=False,
    date_header=False,
    proxy_headers=False,
    server_header=False,
)
