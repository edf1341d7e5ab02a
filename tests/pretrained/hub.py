"""Public models for the tests that are marked `download`, and a hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants


def fetch(load_fn, name):
    """Loads from the hub, or skips where it is out of reach."""
    try:
        return load_fn(name)
    except ConnectionError as error:
        pytest.skip(str(error))


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves one model, whose commits are the folders in `server.root`."""

    def do_HEAD(self):
        parts = self.path.partition("?")[0].split("/")
        root = self.server.root
        commit = next((x for x in parts if len(x) == 40), self.server.main)
        files = {x.name: x.read_bytes() for x in (root / commit).iterdir()}
        if "resolve" in parts:
            body = files[parts[-1]]
        elif "tree" in parts:
            listed = [
                {"type": "file", "path": name, "size": len(x), "oid": _digest(x)}
                for name, x in files.items()
            ]
            body = json.dumps(listed).encode()
        else:
            listed = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "m", "sha": commit, "siblings": listed}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{_digest(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def serving(root, monkeypatch):
    """Points the hub's client at a server of our own, and at an empty cache."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, url = root, f"http://127.0.0.1:{server.server_port}"
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
