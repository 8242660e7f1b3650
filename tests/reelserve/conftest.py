import json
import socket
from dataclasses import dataclass

import pytest

from reelserve.cli import run
from tests.reelserve.stand_in import StandIn


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a failure ends with."""
        [line] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.err.endswith(f"{line}\n")
        return line


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder. Its default URL is a closed port of ours."""

    def command(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    for name in ("REELSERVE_URL", "REELSERVE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command.dead_url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr("reelserve.client.transport.DEFAULT_URL", command.dead_url)
        yield command


@pytest.fixture
def server():
    with StandIn() as stand_in:
        yield stand_in
