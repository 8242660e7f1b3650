"""What a hub's refusals become, against a hub of our own on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from models.errors import SetupError
from models.loading.checkpoint import Checkpoint


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        code = self.path.split("/")[2]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("GatedRepo", "is gated: accept its terms .* HF_TOKEN"),
        ("RepoNotFound", "neither a folder nor a hub model"),
        ("RevisionNotFound", "no revision 'v9'"),
    ],
)
def test_start_up_says_what_to_do(monkeypatch, tmp_path, code, words):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        settings = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        ).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        try:
            with pytest.raises(SetupError, match=words):
                Checkpoint.open(f"org/{code}", "v9")
        finally:
            server.shutdown()
