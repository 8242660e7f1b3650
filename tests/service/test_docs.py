"""Runs the manual's shell and Python examples against the demo, in the order a reader meets them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import ROOT, examples

PAGES = ["README.md", "docs/api.md", "docs/jobs.md", "docs/vlm.md", "docs/cli.md", "docs/bench.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(demo, tmp_path, page):
    (tmp_path / "clip.mp4").write_bytes((ROOT / "tests/data/inputs/three_frames.mp4").read_bytes())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "REELSERVE_URL": demo.url, "no_proxy": "127.0.0.1"}
    blocks = examples(ROOT / page, "bash", "python")
    assert blocks
    for language, code in blocks:
        code = re.sub(r"^reelserve up\b.*", "", code, flags=re.MULTILINE)  # it runs until Ctrl-C
        program = ["bash", "-ec"] if language == "bash" else [sys.executable, "-c"]
        command = [*program, code.replace("http://127.0.0.1:8000", demo.url)]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
