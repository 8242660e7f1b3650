"""Serves the in-process app on loopback, from a thread of the test process."""

import contextlib
import os
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import uvicorn

from deployments.in_process import build_app
from tests.http.calls import connected, until

# Each frame that SmolVLM2 sees takes seconds on a CPU. The short context ends an answer that has no
# `max_tokens`: a small model may repeat itself for thousands of tokens. The studio asks for 256.
QUICK_VLM = {"threads": 1, "max_frames": 1, "max_context": 400}


@contextlib.contextmanager
def serving(args, api_keys=(), visible_gpus=""):
    """A healthy service with `.url`, `.args`, `.http` and `.openai`. Its clients send the first API key."""
    env = {"REELSERVE_API_KEYS": ",".join(api_keys), "CUDA_VISIBLE_DEVICES": visible_gpus}
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        service = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}", args=args)
        with mock.patch.dict(os.environ, env):
            options = {"lifespan": "on", "log_config": None, "timeout_keep_alive": 3600}
            server = uvicorn.Server(uvicorn.Config(build_app(args), timeout_graceful_shutdown=1, **options))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(setattr, server, "should_exit", True)
            until(lambda: server.started or not thread.is_alive())
            assert server.started, "the app did not start; the captured log says why"
            cleanup.enter_context(connected(service, *api_keys[:1]))
            health = until(lambda: (answer := service.http.get("/health")).status_code != 503 and answer)
            assert health.status_code == 200, health.text
        yield service
