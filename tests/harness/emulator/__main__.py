"""Serves the corrected emulator, Roles Anywhere's `/sessions`, and two paths of the harness's own.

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

from . import (  # noqa: F401
    anywhere,
    authorization,
    functions,
    identity,
    logs,
    public_access,
    resources,
    secrets,
    speed,
)
from .patching import account


async def serve(scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
    status, headers = 200, dict[str, str]()
    if (scope.get("method"), scope.get("path")) == ("POST", "/sessions"):
        status, headers, body = anywhere.create_session(await _read(scope, receive))
    elif scope.get("path") == "/_account":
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
    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


async def _read(scope: Any, receive: Any) -> anywhere.Request:
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    headers = {name.decode(): value.decode() for name, value in scope["headers"]}
    body = b"".join(part.get("body", b"") for part in parts)
    return anywhere.Request(scope["query_string"].decode(), headers, body)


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
