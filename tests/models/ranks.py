"""Four real gloo ranks, started once and shared by the tests of every family."""

import functools
import multiprocessing
import os
import socket
import traceback

WORLD = 4


def _generate(mesh, folder, specs, pictures, options):
    from tests.models.parity import load

    return load(folder, mesh, **options).generate(specs, pictures)


def _serve(rank, address, listener, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    import pickle

    from models.parallel import mesh

    mesh.join(rank, 1, WORLD, "cpu", address, listener)
    arrange = functools.cache(mesh.build_mesh)
    while True:
        (cfg, sequence), function, arguments = pipe.recv()
        try:
            layout = arrange(cfg, sequence)
            result = function(layout, *arguments) if rank < cfg * sequence else None
            pipe.send_bytes(pickle.dumps((None, result)))  # by value: torch would share memory
        except Exception:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self):
        self._processes, self._pipes = [], []

    def generate(self, layout, folder, specs, pictures=(), **options):
        """Every rank's output, for a layout (cfg_parallel, sequence_parallel)."""
        return self.run(layout, _generate, str(folder), specs, pictures, options)

    def run(self, layout, function, *arguments):
        """`function(mesh, *arguments)` on each rank of the layout."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((layout, function, arguments))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, timeout=240)
            error, result = ready[0].recv() if ready else ("the ranks hang", None)
            if error:
                self.stop()  # the others may be waiting in a collective
                raise AssertionError(error)
            results[ready[0]] = result
        return [results[pipe] for pipe in self._pipes[: layout[0] * layout[1]]]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        # Imported once instead of once per rank.
        families = ["diffusers.pipelines.wan.pipeline_wan", "models.families.ltx2.denoise"]
        context.set_forkserver_preload(["models.local", *families])
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(WORLD):
                ours, theirs = context.Pipe()
                arguments = rank, listener.getsockname(), listener if rank == 0 else None, theirs
                self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self._processes[-1].start()
                self._pipes.append(ours)
