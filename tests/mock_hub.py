"""A Hugging Face hub on the loopback interface, which serves folders as repositories."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import huggingface_hub

COMMIT = "1" * 40
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/[^/]+(?:/(.*))?)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if asked is None or asked[1] not in self.server.repositories:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        folder = self.server.repositories[asked[1]]
        files = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
        if asked.re is _FILE:
            return self._send_file(asked[2], files)
        if asked[2] == "tree":
            listing = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _digest(file)}
                for name, file in files.items()
                if name.startswith(asked[3] or "")
            ]
            return self._answer(200, {}, json.dumps(listing).encode())
        info = {"id": asked[1], "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
        return self._answer(200, {}, json.dumps(info).encode())

    do_HEAD = do_GET

    def _send_file(self, name, files):
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(name)
        return self._answer(200, {"ETag": _digest(files[name])}, files[name].read_bytes())

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextmanager
def mock_hub():
    """A server at `url`. Put folders in its `repositories`, by id; `downloads` names the files."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.downloads = {}, []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def as_the_hub(monkeypatch, cache):
    """A `mock_hub` that this process takes for the real one."""
    with mock_hub() as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server
