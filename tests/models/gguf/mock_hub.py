"""A hub on loopback that holds a folder's files as one repository, and notes what it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "maker/Tiny-GGUF"
_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.commits = {"main": "a" * 40, "v1": "b" * 40}
        self.gated, self.knows_ranges = False, True
        self.requests, self.downloads, self.peeks = 0, [], []

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path for path in paths}

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        info, file = _INFO.fullmatch(path), _FILE.fullmatch(path)
        if not (info or file) or (info or file)[1] != REPO:
            return self._refuse(404, "RepoNotFound")
        revision = (info[3] or "main") if info else file[2]
        if (commit := hub.commits.get(revision, revision)) not in hub.commits.values():
            return self._refuse(404, "RevisionNotFound")
        return self._describe(commit, info[2] == "tree") if info else self._file(commit, file[3])

    do_HEAD = do_GET

    def _describe(self, commit, as_tree):
        sizes = {name: path.stat().st_size for name, path in self.server.files().items()}
        tree = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
        siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        info = {"id": REPO, "sha": commit, "siblings": siblings}
        self._send(200, json.dumps(tree if as_tree else info).encode())

    def _file(self, commit, name):
        hub = self.server
        if hub.gated:
            return self._refuse(401, "GatedRepo")
        if name not in hub.files():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, status = hub.files()[name].read_bytes(), 200
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            if hub.knows_ranges:
                data, status = data[int(span[1]) : int(span[2]) + 1], 206
            hub.peeks.append((name, len(data)))
        elif self.command == "GET":
            hub.downloads.append(name)
        return self._send(status, data, headers)

    def _refuse(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub(folder, cache, monkeypatch):
    """The client in this process, and those in new ones, use it and an empty cache."""
    from huggingface_hub import constants, hf_api

    folder.mkdir(exist_ok=True)
    with Hub(folder) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}).items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
