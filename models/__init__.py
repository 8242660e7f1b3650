"""The tensor work. Nothing here needs Ray or HTTP: `local.py` runs it in a plain script.

spec/       a request, and what a model accepts
families/   what each architecture computes; `protocol.py` is the interface
engines/    one runner for each stage: text encoder, denoiser, VAE
loading/    checkpoints, load options, and reading weights
sampling/   noise, schedulers, guidance and step caching
parallel/   CFG and sequence parallelism
optimize/   attention backends, quantisation, LoRAs, offload, compilation, VAE tiling
memory/     memory estimates, and the plan that fits a model to a GPU
cost/       a step's FLOPs and traffic under a parallel layout, and its predicted time
vlm/        vision-language models
check/      `reelserve check`, which compares our results with diffusers'
demo/       the tiny built-in model
"""

import sys

from models.old_paths import OldPathImporter

sys.meta_path.insert(0, OldPathImporter())
