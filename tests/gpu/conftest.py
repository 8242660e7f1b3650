import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from models.parallel.mesh import build_mesh
from tests.models.isolation import isolated


@pytest.fixture(autouse=True)
def isolation():
    with isolated():
        yield


@pytest.fixture
def first_rank():
    """Joins a fake process group as the first rank of a layout, and returns its mesh."""

    def join(layout):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.ranks)
        return build_mesh(layout)

    yield join
    dist.destroy_process_group()
