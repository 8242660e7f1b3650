"""The stunts family, with the stand-in for `cuda:0` in each process that Ray gives a GPU."""

import contextlib
import os

from deployments.runtime.stage_device import StageDevice
from models.memory.gpu_semaphore import GpuMemorySemaphore
from tests.service.jobs import stunts

_for_the_process = contextlib.ExitStack()
_start, _someone_waits = StageDevice.__init__, GpuMemorySemaphore.has_waiters


def _start_on_the_standin(self, *arguments, **keywords):
    from tests.gpu.standin import standin_gpu

    _start(self, *arguments, **keywords)
    _for_the_process.enter_context(standin_gpu())


def _note_when_someone_waits(self):
    if waits := _someone_waits(self):
        with open(os.environ["GAVE_WAY"], "a") as file:  # noqa: PTH123
            file.write(f"{os.getpid()}\n")
    return waits


StageDevice.__init__, GpuMemorySemaphore.has_waiters = _start_on_the_standin, _note_when_someone_waits


class OnStandin(stunts.Stunts):
    """Unpickling it imports this module, before the stage starts."""


def open_family(checkpoint, options):
    family = stunts.open_family(checkpoint, options)
    family.__class__ = OnStandin
    return family
