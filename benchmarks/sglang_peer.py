"""SGLang Diffusion at its tuned settings, in an environment and a process of its own."""

import contextlib
import json
import os
import site
import subprocess
import venv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

# It is installed without its pins, so that both sides run on the same torch, diffusers and transformers.
SGLANG = "sglang==1.0.1"
ITS_OTHER_NEEDS = """
addict apache-tvm-ffi blake3 cache-dit cloudpickle compressed-tensors distro easydict einops gguf imageio
imageio-ffmpeg loguru meteorjson msgspec opencv-python-headless partial-json-parser pybase64 python-dateutil
pyzmq remote-pdb scipy setproctitle tiktoken xxhash zstandard
"""
SETTINGS = {
    "SGLANG_DIFFUSION_PLATFORM_OVERRIDE": "cpu",
    "SGLANG_DIFFUSION_WAN_TEXT_PADDING": "longest",  # its tuned text setting
    "SGLANG_DIFFUSION_STAGE_LOGGING": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


def install(folder: Path) -> Path:
    """Returns the environment's Python. An environment that is complete is used again."""
    python, done = folder / "bin/python", folder / "installed"
    if not done.exists():
        venv.create(folder)
        (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(site.getsitepackages()[0])
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, "--no-deps", SGLANG], check=True)
        subprocess.run([*pip, *ITS_OTHER_NEEDS.split()], check=True)
        done.touch()
    return python


class Sglang:
    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self._process, self._log = process, log

    def generate(self, request: Mapping[str, Any], seed: int) -> dict[str, float]:
        """Seconds by stage, and in all, up to a written MP4. There is no HTTP in them."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps({**request, "seed": seed}), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"SGLang stopped:\n{self._log.read_text()[-3000:]}")
        return json.loads(answer)

    def processes(self) -> list[psutil.Process]:
        own = psutil.Process(self._process.pid)
        return [own, *own.children(recursive=True)]


@contextlib.contextmanager
def running(python: Path, source: Path, folder: Path) -> Iterator[Sglang]:
    command = [str(python), "-P", str(Path(__file__).with_name("sglang_worker.py")), str(source)]
    pipe, log = subprocess.PIPE, folder / "sglang.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, cwd=folder, env=os.environ | SETTINGS
        ) as process,
    ):
        yield Sglang(process, log)  # the worker ends when its input is closed
