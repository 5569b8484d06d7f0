"""As much of the Hub as a download needs, on the loopback interface."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+).*)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = {}
        self.settings = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_CACHE": str(cache)}

    def publish(self, repository, folder, branch="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urlsplit(self.path).path
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        key = (api[1], unquote(api[3] or "main")) if api else file and (file[1], unquote(file[2]))
        if key not in self.server.revisions:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.revisions[key]
        if file and unquote(file[3]) not in files:
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if file:
            body = files[unquote(file[3])]
        elif api[2] == "tree":
            entries = [{"type": "file", "path": n, "size": len(b), "oid": _tag(b)} for n, b in files.items()]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": key[0], "sha": commit, "siblings": siblings}).encode()
        return self._answer(200, body, {"X-Repo-Commit": commit, "ETag": f'"{_tag(body)}"'})

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def _tag(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def hub(cache):
    with Hub(cache) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
