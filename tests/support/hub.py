"""A Hugging Face hub on loopback with one model, for the real client to download from.

It speaks HTTP, and Xet as https://huggingface.co/docs/xet/download-protocol describes it.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "c0" * 20
_XET_CHUNK_BYTES = 1 << 16


class Hub(ThreadingHTTPServer):
    """`downloads` lists the files sent whole. `on_download` may return False to refuse one.

    `is_limited` is given each request's method and path, and may have it answered with a 429.
    """

    def __init__(self, repo, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repo, self.downloads = repo, []
        self.commits, self.refs = {COMMIT: folder}, {"main": COMMIT}
        self.on_download = lambda file: True
        self.is_limited, self.limit_s = lambda method, path: False, 0
        self.lists_sizes = self.honours_ranges = True
        self.more_listed = []  # entries for files that it does not have
        self.uses_xet = False  # for weights
        self.xet_files = {}
        self.before_body = lambda file: None  # once the headers of a download are sent
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, folder, ref="main"):
        """Make a new commit, and return it."""
        self.refs[ref] = commit = f"{len(self.commits):02x}" * 20
        self.commits[commit] = folder
        return commit

    def environment(self, home):
        switches = {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_DISABLE_XET": 0, "HF_HUB_OFFLINE": 0}
        return {"HF_ENDPOINT": self.url, "HF_HOME": home, **switches}


def _digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _xorb(data):
    """The chunks of a file, uncompressed, each after its header."""
    chunks = (data[at : at + _XET_CHUNK_BYTES] for at in range(0, len(data), _XET_CHUNK_BYTES))
    return [(b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        routes = {
            f"/api/models/{hub.repo}/revision/(.+)": self._list,
            f"/{hub.repo}/resolve/([^/]+)/(.+)": self._resolve,
            "/xet/token": self._xet_token,
            "/xet/v1/reconstructions/(.+)": self._xet_reconstruction,
            "/xet/xorbs/(.+)": self._xet_xorb,
        }
        if hub.is_limited(self.command, path):
            return self._send(429, b"", {"RateLimit": f'"api";r=0;t={hub.limit_s}'})
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, path):
                return answer(*map(unquote, match.groups()))
        return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET  # noqa: N815

    def _list(self, revision):
        hub = self.server
        if not (folder := hub.commits.get(commit := hub.refs.get(revision, revision))):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = [
            {"rfilename": file.relative_to(folder).as_posix()}
            | ({"size": file.stat().st_size, "blobId": _digest(file)} if hub.lists_sizes else {})
            for file in folder.rglob("*")
            if file.is_file()
        ]
        return self._send_json({"id": hub.repo, "sha": commit, "siblings": files + hub.more_listed})

    def _resolve(self, revision, name):
        hub = self.server
        commit = hub.refs.get(revision, revision)
        file = hub.commits[commit] / name
        headers = {"X-Repo-Commit": commit, "ETag": _digest(file)}
        if hub.uses_xet and file.suffix == ".safetensors":
            hub.xet_files[_digest(file)] = name, file
            headers |= {"X-Xet-Hash": _digest(file), "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
        if self.command == "HEAD":
            self._send(200, file.read_bytes(), headers)
        elif hub.honours_ranges and (wanted := self._range()):
            self._send(206, file.read_bytes()[wanted], headers)
        elif "X-Xet-Hash" in headers:
            self._send(400, b"")  # A test of Xet must not pass without it.
        else:
            self._download(name, file.read_bytes(), 200, headers)

    def _xet_token(self):
        headers = {
            "X-Xet-Cas-Url": f"{self.server.url}/xet",
            "X-Xet-Access-Token": "anything",
            "X-Xet-Token-Expiration": int(time.time()) + 3600,
        }
        self._send(200, b"{}", headers)

    def _xet_reconstruction(self, digest):
        data = self.server.xet_files[digest][1].read_bytes()
        if (start := (self._range() or slice(0, None)).start) >= len(data):
            return self._send(416, b"")
        xorb = _xorb(data)
        chunks, size = {"start": 0, "end": len(xorb)}, sum(map(len, xorb))
        url = f"{self.server.url}/xet/xorbs/{digest}"
        place = {"range": chunks, "url": url, "url_range": {"start": 0, "end": size - 1}}
        terms = [{"hash": digest, "unpacked_length": len(data), "range": chunks}]
        return self._send_json(
            {"offset_into_first_range": start, "terms": terms, "fetch_info": {digest: [place]}}
        )

    def _xet_xorb(self, digest):
        name, file = self.server.xet_files[digest]
        self._download(name, b"".join(_xorb(file.read_bytes())), 206)

    def _range(self):
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return match and slice(int(match[1]), int(match[2]) + 1)

    def _download(self, name, body, status, headers=None):
        if not self.server.on_download(name):
            return self._send(400, b"")
        self.server.downloads.append(name)
        return self._send(status, body, headers, lambda: self.server.before_body(name))

    def _send_json(self, value):
        self._send(200, json.dumps(value).encode())

    def _send(self, status, body, headers=None, before_body=lambda: None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                before_body()
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_client_at(hub, home, monkeypatch):
    """For this process, whose client has read the environment already."""
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
