"""A small HTTPS server on loopback, under the fakes and the proxy."""

from __future__ import annotations

import contextlib
import json
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from http.client import responses
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

from fakes.wire import message, read_body, read_head
from harness.tls import Authority


@dataclass(eq=False)
class Peer:
    """The far end of one connection."""

    port: int
    server_port: int
    since: float


@dataclass
class Request:
    """One request, read whole. Header names are lower case."""

    method: str
    target: str
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    peer: Peer | None = None

    @cached_property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @cached_property
    def form(self) -> dict[str, str]:
        if not self.headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
            return {}
        return dict(parse_qsl(self.body.decode(errors="replace"), keep_blank_values=True))

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class Response:
    """One reply. Header names are lower case."""

    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, value: object, status: int = 200) -> Self:
        return cls(status, json.dumps(value).encode(), {"content-type": "application/json"})

    def json(self) -> Any:
        return json.loads(self.body)


class RefusedError(Exception):
    """Ends a fake's handler with a JSON error reply."""

    def __init__(self, status: int, message: str, **fields: object) -> None:
        super().__init__(message)
        self.response = Response.of({"message": message, **fields}, status)


# A handler that returns None closes the connection without a reply.
Handler = Callable[[Request], Response | None]


class Server:
    """Serves `handler` on a free port until the `with` block ends."""

    def __init__(self, authority: Authority, handler: Handler) -> None:
        self.authority = authority
        self.handler = handler
        self._listener = _Listener(self)
        self.url = f"https://127.0.0.1:{self._listener.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._listener.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown()
        self._listener.server_close()
        for connection in list(self._listener.peers):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, owner: Server) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.owner = owner
        self.context = owner.authority.server_context()
        self.peers: dict[socket.socket, Peer] = {}

    def finish_request(self, request: Any, client_address: Any) -> None:
        peer = Peer(client_address[1], self.server_address[1], time.monotonic())
        # The handshake happens here, on the connection's own thread.
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self.context.wrap_socket(request, server_side=True) as connection:
            self.peers[connection] = peer
            try:
                _Connection(connection, client_address, self)
            finally:
                del self.peers[connection]

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Clients hang up and get killed on purpose.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Connection(socketserver.StreamRequestHandler):
    server: _Listener

    def handle(self) -> None:
        peer = self.server.peers[self.connection]
        while head := read_head(self.rfile):
            (method, target, _), headers = head
            if headers.get("expect") == "100-continue":
                self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request = Request(method, target, headers, read_body(self.rfile, headers), peer)
            response = self.server.owner.handler(request)
            if response is None:
                return
            start = f"HTTP/1.1 {response.status} {responses.get(response.status, 'Unknown')}"
            fields = {"content-length": str(len(response.body)), **response.headers}
            self.wfile.write(message(start, fields, b"" if method == "HEAD" else response.body))
            if headers.get("connection") == "close":
                return
