"""A web server on loopback that fails as a test tells it to."""

import contextlib
import hashlib
import http.server
import re
import threading
import time


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        if (body := self.answer()) is None:
            return
        server = self.server
        body = server.alter(self.path, body)[: next(server.cuts, None)]
        with contextlib.suppress(OSError):  # The client may have had enough.
            for at in range(0, len(body), server.step):
                time.sleep(next(server.pauses, 0))
                self.wfile.write(body[at : at + server.step])
                server.sent += len(body[at : at + server.step])

    def answer(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        server.on_request(self.command)
        content, headers = server.files.get(self.path), dict(server.headers)
        status = next(server.statuses[self.command], None) or (404 if content is None else 200)
        if self.path in server.redirects:
            status, headers["Location"] = 302, server.redirects[self.path]
        body = content if status == 200 else b""
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if status == 200 and server.has_tags:
            headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        if status == 200 and wanted and server.has_ranges:
            first = int(wanted[1])
            body = content[first : int(wanted[2] or len(content)) + 1]
            status = 206 if body else 416
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(content)}"
        if self.command == "HEAD" or server.states_length:
            headers["Content-Length"] = str(len(body))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return body if status in (200, 206) else None

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(files):
    """`cuts`, `pauses` and `statuses` are iterators, which fail one response or write after another."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.redirects, server.headers = files, {}, {}
        server.requests, server.sent, server.step = [], 0, 1 << 16
        server.has_ranges = server.has_tags = server.states_length = True
        server.cuts, server.pauses, server.statuses = iter(()), iter(()), {"HEAD": iter(()), "GET": iter(())}
        server.on_request, server.alter = lambda method: None, lambda path, body: body
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
