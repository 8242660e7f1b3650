"""Runs one denoiser on several GPUs, with CFG parallelism and Ulysses sequence parallelism."""
