import pytest
import torch.distributed as dist

from models.parallel.layout import ParallelLayout


def _groups(mesh):
    sequence = mesh.sequence
    axes = {"cfg": mesh.cfg, "ring": sequence.ring, "ulysses": sequence.ulysses, "tensor": mesh.tensor}
    assert sequence.rank == sequence.ring.rank * sequence.ulysses.size + sequence.ulysses.rank
    return mesh.layout, {
        name: dist.get_process_group_ranks(axis.group)
        for name, axis in (axes | {"tokens": sequence}).items()
        if axis.size > 1
    }


@pytest.mark.parametrize(
    ("layout", "of_last_rank"),
    [
        (ParallelLayout(ring=3), {"ring": [0, 1, 2], "tokens": [0, 1, 2]}),
        (ParallelLayout(sequence=2, ring=2), {"ring": [1, 3], "ulysses": [2, 3], "tokens": [0, 1, 2, 3]}),
        (ParallelLayout(cfg=2, ring=2), {"cfg": [1, 3], "ring": [2, 3], "tokens": [2, 3]}),
        (
            ParallelLayout(sequence=2, tensor=2, shard_weights=True),
            {"ulysses": [1, 3], "tokens": [1, 3], "tensor": [2, 3]},
        ),
    ],
)
def test_the_ranks_that_exchange_the_most_are_neighbours(ranks, layout, of_last_rank):
    assert ranks.run(layout, _groups)[-1] == (layout, of_last_rank)
