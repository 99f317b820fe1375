"""A web server on loopback that serves bytes from memory, counts what it sends, and fails as it is told."""

import http.server
import itertools
import re
import socket
import threading
import urllib.parse


class Site(http.server.ThreadingHTTPServer):
    """`faults` gives what to do with each request, and `get_faults` with each GET: a status, a word, or None."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.get_faults, self.serves_ranges = {}, iter(()), iter(()), True
        self.requests = []  # the method, the name and the bytes sent
        self.closing, self.clock = threading.Event(), itertools.count()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def put(self, name, content):
        self.files[name] = content, f"Fri, 01 Jan {2000 + next(self.clock)} 00:00:00 GMT"
        return f"{self.url}/{name}"

    def put_folder(self, folder):
        for path in folder.iterdir():
            if path.is_file():
                self.put(path.name, path.read_bytes())

    @property
    def bytes_sent(self):
        return sum(size for _, _, size in self.requests)

    def handle_error(self, *details):
        pass  # clients hang up

    def __exit__(self, *details):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *details):
        pass

    def do_GET(self):
        site, name = self.server, urllib.parse.urlsplit(self.path).path[1:]
        fault = next(site.faults, None) or (next(site.get_faults, None) if self.command == "GET" else None)
        if fault == "silence":
            site.closing.wait()
        if fault in ("silence", "reset") or site.closing.is_set():
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        if isinstance(fault, int) or name not in site.files:
            site.requests.append((self.command, name, 0))
            self.send_response(fault if isinstance(fault, int) else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        body, modified = site.files[name]
        span = site.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(body)}")
            body = body[int(span[1]) : int(span[2]) + 1]
        if fault != "short" or self.command == "HEAD":  # a short body has no length, as from an old proxy
            self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", modified)
        self.send_header("ETag", f'"{next(site.clock)}"')  # as if each answer came from another mirror
        if fault:
            self.send_header("Connection", "close")
            body = body[: len(body) // 2]
        if self.command == "HEAD":
            body = b""
        site.requests.append((self.command, name, len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET
