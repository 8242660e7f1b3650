"""A webhook receiver on loopback."""

import base64
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
LOOPBACK = {"private_networks": ["127.0.0.1/32"]}
HANG, ENDLESS = "hang", "endless"


@contextlib.contextmanager
def receiving(*answers):
    """Has `.url` and `.calls`. It gives `.answers` in turn, and repeats the last."""
    receiver, closing = SimpleNamespace(answers=list(answers), calls=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = receiver.answers.pop(0) if len(receiver.answers) > 1 else receiver.answers[0]
            receiver.calls.append(SimpleNamespace(path=self.path, headers=dict(self.headers), body=body))
            if answer != HANG:
                self.send_response(200 if answer == ENDLESS else answer)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
            if answer in (HANG, ENDLESS):
                closing.wait()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}/hook?token=t"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            closing.set()
            server.shutdown()
