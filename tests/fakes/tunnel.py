"""A proxy that speaks SOCKS5 and HTTP's CONNECT, and leads to one port on loopback."""

from __future__ import annotations

import contextlib
import select
import socket
import socketserver
import threading
from typing import Self

from fakes.wire import read_head


class Tunnel(socketserver.ThreadingTCPServer):
    """`hosts` are those that clients asked for, though all of them are taken to `port`."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.address = port, f"127.0.0.1:{self.server_address[1]}"
        self.hosts: list[str] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Connection(socketserver.StreamRequestHandler):
    server: Tunnel

    def handle(self) -> None:
        is_socks = self.connection.recv(1, socket.MSG_PEEK) == b"\x05"
        host, granted = self._socks() if is_socks else self._connect()
        self.server.hosts.append(host)
        far = socket.create_connection(("127.0.0.1", self.server.port))
        other = {self.connection: far, far: self.connection}
        with far, contextlib.suppress(OSError):
            self.wfile.write(granted)
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def _socks(self) -> tuple[str, bytes]:
        read = self.rfile.read
        read(read(2)[1])
        self.wfile.write(b"\x05\x00")
        match read(4)[3]:
            case 1:
                host = socket.inet_ntop(socket.AF_INET, read(4))
            case 4:
                host = socket.inet_ntop(socket.AF_INET6, read(16))
            case _:
                host = read(read(1)[0]).decode()
        read(2)
        return host, b"\x05\x00\x00\x01" + bytes(6)

    def _connect(self) -> tuple[str, bytes]:
        head = read_head(self.rfile)
        return head[0][1].rpartition(":")[0] if head else "", b"HTTP/1.1 200 OK\r\n\r\n"
