"""Where Ray puts the ranks of a replica that spans nodes."""

from collections import Counter
from dataclasses import replace

from deployments.denoiser.bundles import rank_slots, replica_bundles
from tests.deployments.planning.test_startup import cluster, placed
from tests.service.nodes import cluster_of


def ranks_by_node(nodes, bundles):
    nodes.evaluate(f"globals().update(group=ray.util.placement_group({bundles}, 'PACK'))")
    assert nodes.evaluate("group.wait(600)")
    node_of = nodes.evaluate("ray.util.placement_group_table(group)['bundles_to_node_id']")
    nodes.evaluate("ray.util.remove_placement_group(group)")
    return sorted(Counter(node_of[str(slot.bundle)] for slot in rank_slots(bundles)).values())


def test_ulysses_groups_stay_whole_on_nodes_that_they_do_not_fill():
    (placement,) = placed(cluster(3, 3), {"sequence_parallel": 2, "ring_parallel": 2}).models
    together, singly = (
        replica_bundles(each, 4) for each in (placement, replace(placement, ranks_per_bundle=1))
    )
    with cluster_of({"num_gpus": 3}, {"num_gpus": 3}) as nodes:
        assert ranks_by_node(nodes, singly) == [1, 3]
        assert ranks_by_node(nodes, together) == [2, 2]
    assert [(slot.cpus, slot.gpus) for slot in rank_slots(together)] == [(0.05, 1)] * 4
