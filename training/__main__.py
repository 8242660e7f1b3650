"""`python -m training OUT` trains the demo checkpoint from scratch: the VAE, then the transformer."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline

from training import text, transformer, vae

VAE_STEPS = 4_500
TRANSFORMER_STEPS = 14_000


def seed_stage(seed: int, stage: int) -> np.random.Generator:
    """Seeds each training stage separately, so a resumed run gives the same weights as an unbroken one."""
    rng = np.random.default_rng([seed, stage])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


def train(out: Path, seed: int, vae_steps: int, transformer_steps: int) -> None:
    """Writes the checkpoint to `out`, reusing a VAE that an earlier run with the same settings left there."""
    record = out / "vae" / "training.json"
    settings = {"seed": seed, "steps": vae_steps}
    if not record.exists():
        vae.train(vae_steps, seed_stage(seed, 0)).save_pretrained(record.parent)
        record.write_text(json.dumps(settings) + "\n")
    elif (found := json.loads(record.read_text())) != settings:
        raise SystemExit(f"{record.parent} was trained with {found}, not {settings}; use another folder")
    autoencoder = AutoencoderKLWan.from_pretrained(record.parent)

    rng = seed_stage(seed, 1)
    encoder = text.build_encoder()
    examples = transformer.prepare(autoencoder, encoder, transformer_steps * transformer.BATCH_SIZE, rng)
    pipeline = WanPipeline(
        tokenizer=text.build_tokenizer(),
        text_encoder=encoder,
        vae=autoencoder,
        transformer=transformer.train(examples, transformer_steps),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        expand_timesteps=True,
    )
    for name in ("tokenizer", "text_encoder", "transformer", "scheduler"):
        getattr(pipeline, name).save_pretrained(out / name)
    pipeline.save_config(out)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the checkpoint")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vae-steps", type=int, default=VAE_STEPS)
    parser.add_argument("--transformer-steps", type=int, default=TRANSFORMER_STEPS)
    args = parser.parse_args(argv)
    if min(args.vae_steps, args.transformer_steps) < 1 or args.seed < 0:
        parser.error("step counts must be at least 1 and the seed at least 0")
    train(args.out, args.seed, args.vae_steps, args.transformer_steps)


if __name__ == "__main__":
    # Summation order, and so the trained weights, would vary with the thread count.
    torch.set_num_threads(1)
    main()
