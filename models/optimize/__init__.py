"""Speed and memory optimisations. They are applied to loaded modules, so they work for any family."""
