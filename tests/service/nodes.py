"""A Ray cluster of several nodes on this machine, in a process of its own."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from reelserve.loopback import loopback_env
from tests.service.support import RAY_TEST_ENV

ROOT = Path(__file__).parents[2]


class Nodes:
    """`address` joins it. `evaluate` runs an expression in its driver, with `ray`, `serve` and `cluster`."""

    def __init__(self, process, token):
        self._process = process
        self.env = token
        self.address = self.evaluate("cluster.address")

    def evaluate(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("= "):
                return json.loads(line[2:])
        raise AssertionError("the cluster's driver ended")


@contextlib.contextmanager
def cluster_of(*nodes):
    """Each node is a dict of `add_node` arguments, such as made-up `num_gpus`."""
    folder = Path(tempfile.mkdtemp(prefix="reel", dir="/tmp"))
    shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": folder.name * 4, "RAY_TMPDIR": str(folder)}
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.service.nodes", json.dumps(nodes)],
        env=loopback_env(folder / "home") | RAY_TEST_ENV | shared | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield Nodes(process, shared)
    finally:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate()
        shutil.rmtree(folder, ignore_errors=True)


def _drive(nodes):
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for node in nodes:
        cluster.add_node(**{"num_cpus": 2, "include_dashboard": False, "object_store_memory": 2**28} | node)
    ray.init(address=cluster.address, namespace="serve", log_to_driver=False)
    names = {"ray": ray, "serve": serve, "cluster": cluster}
    for line in sys.stdin:
        value = eval(line, names)
        print("=", json.dumps(value, default=vars), flush=True)


if __name__ == "__main__":
    _drive(json.loads(sys.argv[1]))
