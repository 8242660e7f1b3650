"""Runs a page's shell and Python examples against a service, in the order a reader meets them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.http.calls import TIMEOUT_S
from tests.manual import ROOT, examples


def run_examples(page, service, folder):
    shutil.copy(ROOT / "tests/data/inputs/three_frames.mp4", folder / "clip.mp4")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "REELSERVE_URL": service.url, "no_proxy": "127.0.0.1"}
    blocks = examples(page, "bash", "python")
    assert blocks
    for language, code in blocks:
        code = re.sub(r"^reelserve up\b.*", "", code, flags=re.MULTILINE)  # it runs until Ctrl-C
        program = ["bash", "-ec"] if language == "bash" else [sys.executable, "-c"]
        command = [*program, code.replace("http://127.0.0.1:8000", service.url)]
        result = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
