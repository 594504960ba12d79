"""Serves the corrected emulator, and two paths of the harness's own.

`/_busy` tells how much work is in flight. `/_account` takes the account's quota and guardrails.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from ministack import app

from . import authorization, functions, resources, secrets  # noqa: F401
from .patching import account

gateway = app.app


async def serve(scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
    if scope.get("path") not in ("/_busy", "/_account"):
        await gateway(scope, receive, send)
        return
    if scope["path"] == "/_account":
        account.update(json.loads(unquote(scope["query_string"])))
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": str(functions.busy()).encode()})


app.app = serve
app.main()
