"""Ulysses' background exchanges on a device. One card allows a group of one rank, which sends to itself."""

import sys

import pytest
import torch
import torch.distributed as dist

from models.optimize.attention import BackendKernel
from models.parallel import ulysses
from models.parallel.mesh import Axis


@pytest.fixture
def one_rank(gpu, monkeypatch):
    backend = "nccl" if gpu.real else "gloo"
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield Axis(group=dist.group.WORLD)
    dist.destroy_process_group()


@pytest.mark.parametrize("batch", [1, 2])
def test_groups_of_heads_give_whole_attention(gpu, one_rank, batch):
    tokens, kernel = 8191 if gpu.real else 63, BackendKernel("native")
    qkv = torch.randn(3, batch, tokens, 5, 128, generator=torch.Generator().manual_seed(0))
    qkv = qkv.to("cuda", torch.float16).unbind()
    got = ulysses.attend(one_rank, qkv, [tokens], lambda _, *some: kernel(*some), groups=3)
    torch.testing.assert_close(got.cpu(), kernel(*qkv).cpu(), rtol=0, atol=2e-3)
