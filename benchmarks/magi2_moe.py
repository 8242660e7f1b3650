"""The routed experts of one MAGI-2 layer: the grouped matmul against a Python loop over experts.

python -m benchmarks.magi2_moe
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from models.families.magi2.arch import TransformerConfig
from models.families.magi2.layers import swiglu
from models.families.magi2.moe import Experts

ROUNDS = 5


def random_experts(arch: TransformerConfig, heads: int, dtype: torch.dtype, device: str) -> Experts:
    torch.manual_seed(0)
    with torch.device(device):
        experts = Experts(arch, heads, dtype)
    for parameter in experts.parameters():
        parameter.uniform_(-0.1, 0.1)
    experts.router.expert_bias_ema.mul_(0.1)  # a trained router spreads its tokens over all experts
    return experts


def expert_by_expert(experts: Experts, x: torch.Tensor) -> torch.Tensor:
    """The usual loop, with the same router."""
    gate = experts.gate.unflatten(0, (experts.heads, -1))
    chosen, weights = experts.router((x.transpose(0, 1).float() @ gate.mT).sigmoid())
    out = torch.zeros_like(x, dtype=torch.float32)
    for row in range(len(experts.gate)):
        head, expert = divmod(row, gate.shape[1])
        tokens, slots = torch.where(chosen[head] == expert)
        if len(tokens):
            u = x[tokens, head]
            answer = swiglu(u @ experts.W_gate[row], u @ experts.W_up[row]) @ experts.W_down[row]
            out[:, head].index_add_(0, tokens, answer * weights[head, tokens, slots, None])
    return out.to(x.dtype)


def seconds(work: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    work()[0, 0, 0].item()  # waits for the device
    return time.perf_counter() - start


def main() -> None:
    released = TransformerConfig()
    if torch.cuda.is_available():
        device, dtype = "cuda", torch.bfloat16
        cases = [(released, 12, 14_600), (released, 12, 58_000), (released, 2, 116_000)]
    else:  # the released layer has 11 GiB of experts in float32: take one head of it, and all heads narrowed
        device, dtype = "cpu", torch.float32
        narrow = replace(released, hidden_size=384, heads=3, expert_size=160)
        cases = [(released, 1, 512), (released, 1, 4096), (narrow, 12, 512), (narrow, 12, 4096)]
    print(f"{device}, {dtype}, {torch.get_num_threads()} threads, median of {ROUNDS}")
    print("heads x experts | expert | tokens | loop ms | grouped ms | speed-up | difference")
    for arch, heads, tokens in cases:
        experts, width = random_experts(arch, heads, dtype, device), arch.hidden_size // arch.moe_heads
        x = torch.randn(tokens, heads, width, dtype=dtype, device=device)
        ways = partial(expert_by_expert, experts, x), partial(experts, x)
        want, got = (way().float() for way in ways)
        rounds = [[seconds(way) for way in ways] for _ in range(ROUNDS)]
        loop, grouped = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(
            f"{heads} x {arch.experts} | {width} x {arch.expert_size} | {tokens} | {loop:.1f} | "
            f"{grouped:.1f} | {loop / grouped:.2f} | {(got - want).abs().max() / want.abs().max():.0e}"
        )


if __name__ == "__main__":
    main()
