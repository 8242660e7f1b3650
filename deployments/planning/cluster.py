"""Asks Ray which machines and GPUs its cluster has."""

from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.planning.hardware import NO_DRIVER, Node, this_node


def cluster_nodes() -> list[Node]:
    if not ray.is_initialized():  # `serve run reelserve.app:build` builds before it starts Ray
        return [this_node()]
    alive = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]}
    here = ray.get_runtime_context().get_node_id()
    nodes = []
    for node_id, gpus in alive.items():
        if gpus:  # in a task, which has the node's CUDA_VISIBLE_DEVICES and not its caller's
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            node = ray.get(ray.remote(this_node).options(num_cpus=0, scheduling_strategy=there).remote())
            node = node if node.gpus else replace(node, gpu_fault=node.gpu_fault or NO_DRIVER)
        else:
            node = this_node() if node_id == here else Node(node_id, 0)
        nodes.append(replace(node, id=node_id, gpus=gpus, gpu_gib=node.gpu_gib if gpus else None))
    return nodes
