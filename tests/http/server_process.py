"""Serves the in-process app from a process of its own, which a test can kill."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import uvicorn

from deployments.in_process import build_app
from tests.manual import ROOT


@contextlib.contextmanager
def server_process(args, listener):
    """It takes connections from `listener`, which outlives it. Leaving the block kills it without warning."""
    command = [sys.executable, "-m", __name__, json.dumps(args), str(listener.fileno())]
    env = os.environ | {"REELSERVE_API_KEYS": "", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[listener.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    config = uvicorn.Config(build_app(json.loads(sys.argv[1])), lifespan="on", log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
