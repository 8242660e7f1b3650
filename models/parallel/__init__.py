"""All use of torch.distributed."""
