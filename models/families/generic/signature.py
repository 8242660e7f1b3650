"""What a diffusers pipeline's call takes. It is read from the source, since importing it would load torch."""

import ast
import functools
import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Signature:
    defaults: Mapping[str, Any]  # of every parameter; None unless the default is a literal
    required: tuple[str, ...]
    source: str  # of the file that defines the call

    def __contains__(self, name: str) -> bool:
        return name in self.defaults

    def first(self, *names: str) -> str | None:
        """Pipelines spell some parameters differently."""
        return next((name for name in names if name in self), None)

    def numbers(self, pattern: str) -> list[int]:
        """The constants that the file has where `pattern` has its group."""
        return [int(number) for number in re.findall(pattern, self.source)]


@functools.cache
def read_signature(pipeline: str) -> Signature | None:
    """None if the installed diffusers has no such pipeline."""
    if not (found := _find_class(pipeline)):
        return None
    node, source = found
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and method.name == "__call__":
            names = [argument.arg for argument in method.args.args[1:]]
            given = dict(zip(reversed(names), reversed(method.args.defaults), strict=False))
            keywords = zip(method.args.kwonlyargs, method.args.kw_defaults, strict=True)
            nodes = {name: given.get(name) for name in names} | {key.arg: value for key, value in keywords}
            return Signature(
                {
                    name: value.value if isinstance(value, ast.Constant) else None
                    for name, value in nodes.items()
                },
                tuple(name for name, value in nodes.items() if value is None),
                source,
            )
    parents = [base.id for base in node.bases if isinstance(base, ast.Name) and "Pipeline" in base.id]
    return next(filter(None, map(read_signature, parents)), None)


def _find_class(name: str) -> tuple[ast.ClassDef, str] | None:
    package = importlib.util.find_spec("diffusers")
    assert package and package.origin
    for path in sorted(Path(package.origin).parent.glob("pipelines/**/*.py")):
        code = path.read_bytes()
        if f"\nclass {name}(".encode() in code:
            classes = (node for node in ast.parse(code).body if isinstance(node, ast.ClassDef))
            return next(((node, code.decode()) for node in classes if node.name == name), None)
    return None
