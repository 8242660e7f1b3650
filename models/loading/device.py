"""The `deterministic` setting: the same request gives the same bits on the same hardware and layout."""

import os

import torch


def set_deterministic(on: bool) -> None:
    """For the whole process. Call it before the first matmul, when cuBLAS reads its setting."""
    if on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False  # choosing kernels by timing them is not repeatable
    if on != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler, which is slow
        torch.use_deterministic_algorithms(on)
        torch.backends.cudnn.deterministic = on
        # Filling every new tensor costs a pass over it, and nothing here reads one before writing it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
