"""Builds models on the meta device, to learn their tensors from config files alone.

This needs torch, so a process without it runs this file as a child: JSON in, JSON out.
"""

import contextlib
import importlib
import json
import sys
from typing import Any


def outline(library: str, class_name: str, config: dict[str, Any]) -> dict[str, Any] | None:
    """The config with the class's defaults, and each tensor's shape, bytes and whether it is cast."""
    import torch

    # As in `Loader`, any other library is one of diffusers' pipeline packages, never a checkpoint's code.
    package = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    try:
        cls = getattr(importlib.import_module(package), class_name)
        with torch.device("meta"):
            model = (
                cls.from_config(config) if hasattr(cls, "from_config") else cls(cls.config_class(**config))
            )
        full = model.config.to_dict() if hasattr(model.config, "to_dict") else dict(model.config)
    except Exception:  # loading the model will report what is wrong with it
        return None
    stored = model.state_dict().keys()
    named = *model.named_parameters(), *model.named_buffers()  # these name a tied weight once
    tensors = {name: (tuple(t.shape), t.nbytes, t.is_floating_point()) for name, t in named if name in stored}
    return {"config": json.loads(json.dumps(full, default=str)), "tensors": tensors}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outlines = [outline(*request) for request in json.load(sys.stdin)]
    json.dump(outlines, sys.stdout)
