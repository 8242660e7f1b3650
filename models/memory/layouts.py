"""One rank's memory under a parallel layout: what tensor parallelism and `shard_weights` leave of it."""

from dataclasses import replace

from models.families.protocol import Family
from models.loading.options import LoadOptions
from models.memory.stage import BlockSize, ModuleSize, StageMemory
from models.parallel.layout import ParallelLayout


def denoiser_memory(family: Family, options: LoadOptions, layout: ParallelLayout) -> StageMemory | None:
    """Activations are counted as without tensor parallelism, which leaves the widest of them whole."""
    memory = family.memory("denoiser", options, layout.cfg, layout.token_shards)
    if memory is None or (layout.tensor == 1 and layout.weight_shards == 1):
        return memory
    return replace(memory, modules=tuple(_on_one_rank(module, layout) for module in memory.modules))


def _on_one_rank(module: ModuleSize, layout: ParallelLayout) -> ModuleSize:
    if not (module.blocks and module.name.startswith("transformer")):
        return module
    tensor, shards = layout.tensor, layout.weight_shards

    def matrices(block: BlockSize) -> int:
        return block.unsplit + (block.matrices - block.unsplit) // tensor

    def divided(block: BlockSize) -> int:
        return matrices(block) // shards + block.experts // tensor

    held = [block.total - block.matrices - block.experts + divided(block) for block in module.blocks]
    gathered = [matrices(block) for block in module.blocks] if shards > 1 else [0]
    return replace(
        module,
        total=module.total - module.in_blocks + sum(held),
        in_blocks=sum(held),
        largest_block=max(held),
        gathered=sum(gathered),
        gather_buffers=2 * max(gathered),
        copied=sum(divided(block) - (block.experts if tensor == 1 else 0) for block in module.blocks),
    )
