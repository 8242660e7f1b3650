"""Runs one denoiser on several GPUs, by dividing its guidance branches, tokens, layers or weights."""
