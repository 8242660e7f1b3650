"""A small Hugging Face Hub on loopback. It serves folders as repositories, and records whole downloads."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

from models.loading import listing, weight_sizes

ROUTE = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.downloads, self._monkeypatch = {}, [], monkeypatch

    def add(self, repo, folder, branch="main"):
        """Returns the commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, folder)))
        return commit

    def go_offline(self):
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        _forget()

    def weights_downloaded(self):
        return sorted({name for name in self.downloads if name.endswith((".safetensors", ".bin", ".ckpt"))})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, repo, route, revision, name = ROUTE.fullmatch(unquote(urlsplit(self.path).path)).groups()
        if repo not in self.server.revisions:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit, folder = self.server.revisions[repo].get(revision or "main", (None, None))
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit}
        if not (folder / (name or "")).exists():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if api:
            files = {str(p.relative_to(folder)): p for p in (folder / (name or "")).rglob("*") if p.is_file()}
            tree = [
                {"type": "file", "path": n, "oid": commit, "size": p.stat().st_size} for n, p in files.items()
            ]
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, headers, json.dumps(tree if route == "tree" else info).encode())
        body = (folder / name).read_bytes()
        headers["ETag"] = hashlib.sha1(body).hexdigest()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, headers, body[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(200, headers, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def fake_hub(monkeypatch, cache):
    with Hub(monkeypatch) as hub:
        url, resolve = f"http://127.0.0.1:{hub.server_port}", socket.getaddrinfo

        def only_the_hub(host, port, *arguments, **keywords):
            assert (host, port) == hub.server_address, f"a test tried to reach {host}"
            return resolve(host, port, *arguments, **keywords)

        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps a client of its own
        monkeypatch.setattr(socket, "getaddrinfo", only_the_hub)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            _forget()


def _forget():
    for cached in (listing._repository_files, weight_sizes._remote_header, weight_sizes._hub_answers):
        cached.cache_clear()
