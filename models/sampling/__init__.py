"""The parts of a denoising loop that families share: noise, schedulers, guidance, step cache, previews."""
