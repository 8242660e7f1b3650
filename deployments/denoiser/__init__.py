"""The Denoiser deployment: a coordinator that steps a group of rank actors through the denoising loop."""
