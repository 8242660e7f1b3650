"""Peak memory of MAGI-2's attention with sinks, as the tokens double up to a 540p sample's 58,000.

OMP_NUM_THREADS=1 python -m benchmarks.magi2_attention
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from models.families.magi2.arch import TransformerConfig
from models.families.magi2.sinks import SinkKernel

TOKENS = (3625, 7250, 14_500, 29_000, 58_000)
MAX_SCORE_BYTES = 2**30  # beyond this the explicit form is not run


def with_scores(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The definition: a softmax over the keys and one more column."""
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k) / q.shape[-1] ** 0.5
    column = logits[:, None].to(q.dtype).expand(*scores.shape[:3], 1)
    return torch.einsum("bqhk,bkhd->bqhd", torch.cat([scores, column], dim=3).softmax(3)[..., :-1], v)


def peak_mib(work: Callable[[], torch.Tensor]) -> float:
    """What torch's allocator hands out during `work`, the kernel's scratch space included."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 2**20


def main() -> None:
    arch = TransformerConfig()
    on_gpu = torch.cuda.is_available()
    device, dtype, heads = ("cuda", torch.bfloat16, arch.heads) if on_gpu else ("cpu", torch.float32, 1)
    print(f"{device}, {dtype}, {heads} x {arch.head_dim} heads")
    print("tokens | peak MiB | with the score matrix")
    for tokens in TOKENS:
        q, k, v = torch.randn(3, 1, tokens, heads, arch.head_dim, device=device, dtype=dtype)
        inputs = q, k, v, torch.zeros(heads, device=device)
        small = heads * tokens**2 * q.element_size() < MAX_SCORE_BYTES
        explicit = f"{peak_mib(partial(with_scores, *inputs)):.0f}" if small else "not run"
        fused = peak_mib(partial(SinkKernel(inputs[3], "native"), q, k, v))
        print(f"{tokens} | {fused:.1f} | {explicit}")


if __name__ == "__main__":
    main()
