"""The whole of `args`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from deployments.settings.base import Folder, Section
from deployments.settings.model import ModelSettings
from deployments.settings.vlm import MediaSettings, VlmSettings
from deployments.validation import explain
from models.errors import SetupError


class Settings(Section):
    models: list[ModelSettings] = Field([ModelSettings()], min_length=1)
    vlm: list[VlmSettings] = Field([VlmSettings()])
    media: MediaSettings = MediaSettings()
    wait_for_resources: bool = False
    answer: Literal["path", "b64"] = "path"
    data_dir: Folder = "~/.local/share/reelserve"
    step_dump_dir: Folder | None = None
    keep: int = Field(256, ge=0)
    max_queue: int = Field(64, ge=1)

    @field_validator("vlm", mode="before")
    @classmethod
    def _one_several_or_none(cls, value: Any) -> Any:
        return [] if value is None else value if isinstance(value, list) else [value]


def read_settings(args: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(dict(args))
    except ValidationError as error:
        raise SetupError(explain(error, Settings, "key")) from None
