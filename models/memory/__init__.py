"""Estimates each stage's GPU memory without loading it, and plans offload and VAE tiling to fit.

`estimate` gives a stage's `StageMemory`, `plan` fits the stages onto GPUs, and `gpu_semaphore` keeps them
within that plan as they run. Importing these modules does not import torch.
"""
