"""HTTP/1.1 messages. The standard library's header parser would double the proxy's work."""

from io import BufferedIOBase


def message(start: str, headers: dict[str, str], body: bytes) -> bytes:
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{start}\r\n{fields}\r\n".encode("latin-1") + body


def read_head(stream: BufferedIOBase) -> tuple[list[str], dict[str, str]] | None:
    """The parts of the first line, and the headers by lower-case name. None if the stream ends."""
    start, headers = stream.readline().decode("latin-1"), {}
    while (line := stream.readline().decode("latin-1")) != "\r\n":
        if not line:
            return None
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return start.split(" ", 2), headers


def read_body(stream: BufferedIOBase, headers: dict[str, str]) -> bytes:
    """Takes `transfer-encoding` out of `headers`, since the body comes back whole."""
    if headers.pop("transfer-encoding", "") != "chunked":
        return stream.read(int(headers.get("content-length", 0)))
    body = b""
    while size := int(stream.readline().partition(b";")[0], 16):
        body += stream.read(size + 2)[:size]
    while stream.readline().strip():
        pass
    return body
