"""The parameters of a diffusers pipeline's `__call__`, from `inspect.signature`.

Importing a pipeline imports torch, which the builder and the ingress must not do. So a process without torch
runs this file as a child, with the pipeline's name as its argument, and reads JSON from it.
"""

import contextlib
import functools
import inspect
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_CHILD_TIMEOUT_S = 300


@dataclass(frozen=True)
class Signature:
    defaults: Mapping[str, Any]  # of every parameter; None unless the default is a number, bool or string
    required: Sequence[str]

    def __contains__(self, name: str) -> bool:
        return name in self.defaults

    def first(self, *names: str) -> str | None:
        """The first of these parameters that the call has. Pipelines spell some of them differently."""
        return next((name for name in names if name in self), None)


@functools.cache
def read_signature(pipeline: str) -> Signature | None:
    """None if the installed diffusers has no such pipeline."""
    fields = _inspect(pipeline) if "torch" in sys.modules else _inspect_in_child(pipeline)
    return Signature(**fields) if fields else None


def _inspect(pipeline: str) -> dict[str, Any] | None:
    import diffusers

    cls = getattr(diffusers, pipeline, None)
    if not (inspect.isclass(cls) and issubclass(cls, diffusers.DiffusionPipeline)):
        return None
    _self, *parameters = inspect.signature(cls.__call__).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "defaults": {p.name: p.default if isinstance(p.default, int | float | str) else None for p in named},
        "required": [p.name for p in named if p.default is p.empty],
    }


def _inspect_in_child(pipeline: str) -> dict[str, Any] | None:
    from models.errors import SetupError  # here, because the child may be unable to import this project

    if not pipeline.isidentifier():
        return None
    command = [sys.executable, "-P", __file__, pipeline]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_CHILD_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise SetupError(f"importing {pipeline} from diffusers took over {_CHILD_TIMEOUT_S} s") from None
    if child.returncode:
        raise SetupError(f"cannot import {pipeline} from diffusers: {child.stderr.strip()[-500:]}")
    return json.loads(child.stdout)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        found = _inspect(sys.argv[1])
    json.dump(found, sys.stdout)
