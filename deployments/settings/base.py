"""The base class and field types that all sections of the config share."""

import os
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from models.loading.hub_url import parse_hub_url

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, validate_default=True)


def expand_home(path: str) -> str:
    """Expands `~`. The launcher gives Ray a temporary HOME, so REELSERVE_HOME names the user's own."""
    home = os.environ.get("REELSERVE_HOME")
    if home and (path == "~" or path.startswith("~/")):
        return home + path[1:]
    return str(Path(path).expanduser()) if path.startswith("~") else path


def _absolute(path: str) -> str:
    return str(Path(expand_home(path)).absolute())


def _weights(where: str) -> str:
    if not where.strip():
        raise ValueError("give a file, a folder or a hub URL")
    return where if parse_hub_url(where) else _absolute(where)


Auto = Annotated[T | None, BeforeValidator(lambda value: None if value == "auto" else value)]
Source = Annotated[str, AfterValidator(expand_home)]
Folder = Annotated[str, AfterValidator(_absolute)]
Weights = Annotated[str, AfterValidator(_weights)]
Location = Annotated[str, AfterValidator(lambda where: where if "://" in where else _absolute(where))]
