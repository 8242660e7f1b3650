"""The service. `graph.py` wires it up on Ray Serve, and `in_process.py` without Ray.

A request enters at `ingress/`, is resolved and driven by `generation/`, and passes through three stages:
`text_encoder.py`, `denoiser/` and `vae_decoder.py`. The tensor work itself is in `models/`.
"""
