"""A store that fails: a web server on loopback, in a process of its own, for the files under one folder.

A folder that holds a file named `RATE` is served with faults, in the share of requests that the file gives. Each fault
adds a line to the folder's `LOG`.
"""

import contextlib
import email.utils
import http.server
import random
import re
import select
import socket
import socketserver
import threading
import time
from pathlib import Path
from typing import NoReturn

RATE, LOG = "fault rate", "faults"

_WEIGHTS = {"status 503": 6, "status 429": 3, "reset": 8, "cut": 12, "short": 4, "stall": 4, "silence": 1, "refusal": 1}
_SILENCE = 1.5  # seconds: over a quarter of the short timeout, after which a request is made again


def reserve_port() -> socket.socket:
    """Bound but not listening, so that while the server refuses connections, no other program can get its port."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def serve(holder: socket.socket, root: Path) -> NoReturn:
    while True:
        with _Server(holder.getsockname(), root) as server:
            while not server.is_refusing.is_set():
                server.handle_request()
        time.sleep(random.uniform(0.02, 0.3))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = allow_reuse_port = daemon_threads = True
    request_queue_size, timeout = 256, 0.1

    def __init__(self, address: tuple[str, int], root: Path) -> None:
        self.root, self.is_refusing = root, threading.Event()
        super().__init__(address, _Handler)

    def handle_error(self, *details: object) -> None:
        """Clients hang up, or are killed."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *details: object) -> None:
        pass

    def handle_one_request(self) -> None:
        """An idle connection is soon closed, or the client's end would count as a descriptor that was left behind."""
        self.close_connection = True
        if select.select([self.connection], [], [], 0.2)[0]:
            super().handle_one_request()

    def do_GET(self) -> None:
        path = (self.server.root / self.path.lstrip("/")).resolve()
        if not path.is_relative_to(self.server.root):
            return self.send_error(403)
        fault = _draw_fault(path.parent)
        if fault == "refusal":
            self.server.is_refusing.set()
        if fault == "silence":
            time.sleep(_SILENCE)
        if fault in ("refusal", "silence", "reset"):
            self.close_connection = True
            return None
        if fault.startswith("status"):
            return self.send_error(int(fault.split()[1]))
        if not path.is_file():
            return self.send_error(404)
        return self._send(path, fault)

    do_HEAD = do_GET

    def _send(self, path: Path, fault: str) -> None:
        body = path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(body)}")
            body = body[int(span[1]) : int(span[2]) + 1]
        if fault != "short" or not span:  # a short body has no length, so it seems to end in good order
            self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", email.utils.formatdate(path.stat().st_mtime, usegmt=True))
        if fault in ("cut", "short"):
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command == "GET":
            middle = random.randint(0, len(body))
            self.wfile.write(body[:middle])
            if fault == "stall":
                time.sleep(random.uniform(0.01, 0.3))
            if fault not in ("cut", "short"):
                self.wfile.write(body[middle:])


def _draw_fault(folder: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        if random.random() < float((folder / RATE).read_text()):
            [fault] = random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
            with (folder / LOG).open("a") as log:
                log.write(f"store: {fault}\n")
            return fault
    return ""
