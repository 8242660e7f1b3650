"""Builds a model on the meta device, to find its tensor shapes from its config alone.

This needs torch. A process that has not imported torch runs this file as a subprocess, with JSON on standard
input and output.
"""

import contextlib
import importlib
import json
import sys
from typing import Any


def describe_model(library: str, class_name: str, config: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the config with its defaults, and each tensor's shape, bytes and whether it is a float."""
    import torch

    # As in `Loader`, any other library name means a diffusers pipeline package. A checkpoint's own code is
    # never imported.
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
    named = *model.named_parameters(), *model.named_buffers()  # these list a tied weight only once
    tensors = {name: (tuple(t.shape), t.nbytes, t.is_floating_point()) for name, t in named if name in stored}
    return {"config": json.loads(json.dumps(full, default=str)), "tensors": tensors}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outlines = [describe_model(*request) for request in json.load(sys.stdin)]
    json.dump(outlines, sys.stdout)
