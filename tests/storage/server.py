"""An HTTP server on loopback that misbehaves on purpose.

with Server() as server:
    url = server.put("/a.txt", b"content")
    server.plan = [Act(status=503), Act(cut=3)]  # For the next two requests.
    server.always = Act(cut=100, how="reset")  # For the rest; or a function of the request.
"""

import contextlib
import gzip
import hashlib
import re
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Act:
    """What to do with one request."""

    status: int | None = None  # Answer with this, and no content.
    headers: dict = field(default_factory=dict)
    cut: int | None = None  # Send only this many bytes of the body; -1 is not even the headers.
    how: str = "close"  # After a cut: "close", "reset" or "stall".
    ranges: bool = True
    range_status: int = 206  # With another, the reply does not say that it is a range.
    validators: tuple = ("ETag", "Last-Modified")
    gzip: str = ""  # "stored": ranges count encoded bytes; "dynamic": the range is encoded.
    framing: str = "length"  # Or "chunked", or "close".
    drip: tuple | None = None  # Bytes at a time, and seconds between them.
    before: Callable | None = None


@dataclass
class Request:
    target: str
    headers: dict
    port: int
    sent: int = 0

    @property
    def start(self):
        return int(re.search(r"\d+", self.headers.get("range", "0"))[0])


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_address[1]}"
        self.tls = tls
        self.objects = {}
        self.plan = []
        self.always = Act()
        self.requests = []
        self.connections = set()

    def put(self, path, content):
        self.objects[path] = content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'
        return self.url + path

    @property
    def sent(self):
        """Bytes of all bodies so far."""
        return sum(request.sent for request in self.requests)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, connection, address):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.tls:
            connection = self.tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        self.connections.add(connection)
        super().process_request(connection, address)

    def finish_request(self, connection, address):
        with contextlib.suppress(OSError):  # Clients may leave whenever they like.
            super().finish_request(connection, address)

    def shutdown_request(self, connection):
        connection.close()
        self.connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.record = request = Request(self.path, headers, self.client_address[1])
        server.requests.append(request)
        try:
            act = server.plan.pop(0)
        except IndexError:
            act = server.always(request) if callable(server.always) else server.always
        if act.before:
            act.before()
        status, headers, body = self.answer(act, headers)
        if act.framing == "length":
            headers["Content-Length"] = len(body)
        elif act.framing == "chunked":
            headers["Transfer-Encoding"] = "chunked"
        else:
            headers["Connection"] = "close"
        if act.cut != -1:
            self.send_response(status)
            for name, value in (headers | act.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.send_body(act, body[: act.cut])
        if act.cut is not None and act.cut < len(body):
            self.misbehave(act.how)
        elif act.framing == "chunked" and status != 304:
            self.wfile.write(b"0\r\n\r\n")

    def answer(self, act, asked):
        found = self.server.objects.get(unquote(urlsplit(self.path).path))
        if act.status or found is None:
            return act.status or 404, {}, b""
        body, etag = found
        known = {"ETag": etag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        status, headers = 200, {name: known[name] for name in act.validators}
        if "ETag" in headers and asked.get("if-none-match") == etag:
            return 304, headers, b""
        if act.gzip:
            headers["Content-Encoding"] = "gzip"
        if act.gzip == "stored":
            body = gzip.compress(body, 1, mtime=0)
        if act.ranges:
            headers["Accept-Ranges"] = "bytes"
        if act.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", asked.get("range", ""))):
            start, stop = int(span[1]), min(int(span[2] or len(body)) + 1, len(body))
            if start >= len(body):
                return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
            if act.range_status == 206:
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            status, body = act.range_status, body[start:stop]
        if act.gzip == "dynamic":  # Other bytes each time, for the same content.
            body = gzip.compress(body, 1 + len(self.server.requests) % 9)
        return status, headers, body

    def send_body(self, act, body):
        size, pause = act.drip or (1 << 16, 0)
        for start in range(0, len(body), size):
            piece = body[start : start + size]
            self.record.sent += len(piece)
            chunked = act.framing == "chunked"
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
            if pause:
                time.sleep(pause)

    def misbehave(self, how):
        self.close_connection = True
        if how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif how == "stall":
            self.connection.recv(1)  # Until either side closes.
