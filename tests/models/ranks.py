"""Four real gloo ranks, started once and shared by the tests of every family."""

import functools
import gc
import multiprocessing.connection
import os
import pickle
import socket
import traceback

import numpy as np

from models.engines.denoise import DenoiseEngine
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.local import Output
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import build_mesh, join
from models.tensors import unpack
from models.wire import Frames, Sound
from tests.models.parity import cached, shared
from tests.models.pausing import inputs_for

WORLD = 4
# The fork server imports these once, instead of each rank for itself.
PRELOADED = [
    __name__,
    "diffusers.pipelines.wan.pipeline_wan",
    *(
        f"models.families.{name}.denoise"
        for name in ("cogvideox", "flux", "ltx", "ltx2", "magi2", "sd", "wan")
    ),
]


@cached
def denoiser_on(mesh, folder, family=None, **options):
    opened = find_family(Checkpoint.open(str(folder)), options=family)
    return DenoiseEngine(opened, LoadOptions(threads=1, **options), mesh)


def _denoise(mesh, folder, options, inputs):
    engine = denoiser_on(mesh, folder, **options)
    steps = [engine.step() for _ in range(engine.start(*inputs))]
    return [unpack(step.latents) for step in steps if step.latents], *engine.finish()


def _decode(vae, specs, latents):
    parts = list(vae.decode(specs, latents))
    frames = np.concatenate([part.pixels for part in parts if isinstance(part, Frames)], axis=1)
    return frames, next((part.samples for part in parts if isinstance(part, Sound)), None)


def _serve(rank, address, listener, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    gc.freeze()  # a collection would otherwise go through, and so copy, all that the fork shares
    join(rank, ParallelLayout(sequence=WORLD), "cpu", address, listener)
    mesh_of = functools.cache(build_mesh)
    while True:
        layout, function, arguments = pipe.recv()
        try:
            mesh = mesh_of(layout)
            result = function(mesh, *arguments) if rank < layout.ranks else None
            pipe.send_bytes(pickle.dumps((None, result)))  # by value: torch would share memory
        except Exception:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self):
        self._processes, self._pipes = [], []

    def generate(self, layout, folder, specs, pictures=(), **options):
        """Every rank's output, for a layout as `run` takes it.

        As in the service, the ranks hold only the denoiser. This process encodes, and decodes their latents.
        """
        local, decoded, outputs = shared(folder, **options), {}, []
        inputs = inputs_for(local, specs, pictures)
        for steps, latents, report in self.run(layout, _denoise, folder, options, inputs):
            key = pickle.dumps(latents)
            if key not in decoded:
                decoded[key] = _decode(local.vae, inputs[0], latents)
            outputs.append(Output(*decoded[key], steps, report, report.trace))
        return outputs

    def run(self, layout, function, *arguments):
        """`function(mesh, *arguments)` on each rank of a `ParallelLayout`, or of a tuple of its fields."""
        layout = layout if isinstance(layout, ParallelLayout) else ParallelLayout(*layout)
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((layout, function, arguments))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, timeout=600)
            error, result = ready[0].recv() if ready else ("the ranks hang", None)
            if error:
                self.stop()  # the others may be waiting in a collective
                raise AssertionError(error)
            results[ready[0]] = result
        return [results[pipe] for pipe in self._pipes[: layout.ranks]]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(WORLD):
                ours, theirs = context.Pipe()
                arguments = rank, listener.getsockname(), listener if rank == 0 else None, theirs
                self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self._processes[-1].start()
                self._pipes.append(ours)
