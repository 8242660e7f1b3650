"""Wan 14B's denoiser within a 24 GB card's memory, against the whole model on a larger GPU.

python -m benchmarks.offload

It needs a GPU of 40 GB, and 28 GB of disk and of host memory for the random weights.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.random_wan import NEGATIVE, PROMPT
from benchmarks.slim_models import SLIM_MODELS
from models.check.measuring import release_memory, synchronized_time
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.families import find_family
from models.families.protocol import Family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.memory.plan import CONTEXT_BYTES, usable_bytes
from models.memory.stage import GIB, Budget
from models.out_of_memory import use_expandable_segments
from models.tensors import unpack_all

OPTIONS = LoadOptions(device="cuda", dtype="bf16")


def save(folder: Path) -> Path:
    return replace(SLIM_MODELS["Wan-14B"], on_gpu={"transformer": {}}).save(folder, "cuda")


def denoise(family: Family, options: LoadOptions) -> torch.Tensor:
    """Two steps of the default request. The first also brings the resident blocks to the GPU."""
    spec = family.card.default_spec(PROMPT, negative_prompt=NEGATIVE, steps=2, width=832, height=480)
    text = TextEngine(family, OPTIONS).encode([spec])
    release_memory("cuda")
    start = synchronized_time()
    engine = DenoiseEngine(family, options)
    loading = synchronized_time() - start
    first, second = (engine.step().ms / 1000 for _ in range(engine.start([spec], text, None)))
    latents, report = engine.finish()
    print(
        f"offload {options.offload}: loading {loading:.0f} s, steps {first:.2f} and {second:.2f} s, "
        f"peak {report.trace.peak_memory_mb['denoiser'] / 1024:.1f} GiB, "
        f"resident blocks {report.trace.effective['resident_blocks']}",
        flush=True,
    )
    return unpack_all(latents.arrays, torch.device("cpu"))["video"]


def compare(source: Path) -> None:
    family = find_family(Checkpoint.open(str(source)))
    whole = denoise(family, OPTIONS)
    offloaded = replace(OPTIONS, offload="sequential")
    memory = family.memory("denoiser", offloaded)
    assert memory
    budget = Budget(usable_bytes(24 * GIB, processes=3), memory)
    # The budget is for live tensors. What the plan keeps back for the allocator is allowed on top.
    allowed = 24 * GIB - 3 * CONTEXT_BYTES
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    print(f"The allocator is now held to {allowed / GIB:.1f} GiB, for a budget of {budget.bytes / GIB:.1f}")
    print(f"The same latents: {torch.equal(denoise(family, replace(offloaded, budget=budget)), whole)}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    use_expandable_segments()  # as the service does
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        compare(save(Path(folder)))


if __name__ == "__main__":
    main()
