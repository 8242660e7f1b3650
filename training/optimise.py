"""The training loop that the VAE and the transformer share."""

import time
from collections.abc import Callable

import torch
from torch import nn

WARMUP_STEPS = 30
DECAY_SHARE = 0.7
REPORT_EVERY = 100


def optimise(
    model: nn.Module, loss_at: Callable[[int], torch.Tensor], steps: int, learning_rate: float
) -> None:
    """Trains with Muon on the weight matrices and AdamW on the rest. The learning rate decays to zero."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, weight in weights.items():
        for_muon = name.endswith("weight") and weight.ndim > 1
        (matrices if for_muon else others).append(weight)
    # Muon takes only 2-D tensors, so it updates the convolutions through flat views.
    views = [matrix.detach().view(len(matrix), -1) for matrix in matrices]
    optimisers = [
        torch.optim.Muon(
            views, learning_rate, 0.02, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]

    total, started = 0.0, time.process_time()
    for step in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_at(step)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights.values(), 1.0, error_if_nonfinite=True, foreach=True)
        for view, matrix in zip(views, matrices, strict=True):
            view.grad = None if matrix.grad is None else matrix.grad.reshape(view.shape)
        lr_factor = min((step + 1) / WARMUP_STEPS, 1, (1 - step / steps) / DECAY_SHARE)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate * lr_factor
            optimiser.step()

        total += loss.item()
        if (step + 1) % REPORT_EVERY == 0:
            progress = f"{step + 1}/{steps} loss {total / REPORT_EVERY:.5f}"
            print(f"{type(model).__name__} {progress}, {time.process_time() - started:.0f} CPU s", flush=True)
            total = 0.0
