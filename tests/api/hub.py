"""The file routes of a Hugging Face hub, on loopback."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Files)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # a commit and its folder, by repository and revision
        self.failures = {}  # by method and file name: a status, or `None` to hang up
        self.failed = 0  # how many requests have met one of those

    def push(self, repository, folder, branch="main"):
        commit = hashlib.sha1(f"{repository} {folder}".encode()).hexdigest()
        self.revisions |= {(repository, name): (commit, folder) for name in (branch, commit)}
        return commit


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", self.path)
        repository, revision, name = map(unquote, route.groups()) if route else ("", "", "")
        if (failure := (self.command, name)) in self.server.failures:
            status = self.server.failures[failure]
            self.server.failed += 1
            return status and self.answer(status, {})
        if (repository, revision) not in self.server.revisions:
            is_known = any(own == repository for own, _ in self.server.revisions)
            return self.answer(
                404, {"X-Error-Code": ("Revision" if is_known else "Repo") + "NotFound"}
            )
        commit, folder = self.server.revisions[repository, revision]
        if not (folder / name).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = (folder / name).read_bytes()
        return self.answer(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data
        )

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def hub_server():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
