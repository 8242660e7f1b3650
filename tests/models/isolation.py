"""Keeps what loading a model sets for the whole process from reaching the next test."""

import contextlib
import gc
import os
from unittest import mock

import torch


@contextlib.contextmanager
def isolated():
    """Restores the environment and torch's flags, and limits garbage collection to what the block creates.

    With torch and diffusers imported, a full collection takes about 0.3 s, and the engines ask for many.
    """
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    deterministic = torch.are_deterministic_algorithms_enabled()
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        undo.callback(torch.use_deterministic_algorithms, deterministic)
        for owner, flag in [
            (cudnn, "benchmark"),
            (cudnn, "deterministic"),
            (torch.utils.deterministic, "fill_uninitialized_memory"),
        ]:
            undo.callback(setattr, owner, flag, getattr(owner, flag))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        gc.collect()
        gc.freeze()  # for good: after `unfreeze`, the next fixture would pay for a full collection
        yield
