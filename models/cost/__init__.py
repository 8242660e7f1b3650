"""Predicts the time of a denoising step under a parallel layout, from config files. It does not import torch.

`count` gives a step's work, `traffic` what the ranks send each other for it, and `timing` the seconds.
"""
