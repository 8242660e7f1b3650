"""The top level of the config's `args`, and the function that validates it."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from deployments.settings.base import Folder, Location, Section
from deployments.settings.browsers import HostName, Origin
from deployments.settings.model import ModelSettings
from deployments.settings.tenant import TenantName, TenantSettings
from deployments.settings.validation import explain
from deployments.settings.vlm import MediaSettings, VlmSettings
from models.errors import SetupError

DEFAULT_KEYS_ENV = "REELSERVE_API_KEYS"


class Settings(Section):
    models: list[ModelSettings] = Field(default=[ModelSettings()], min_length=1)
    vlm: list[VlmSettings] = Field(default=[VlmSettings()])
    media: MediaSettings = MediaSettings()
    wait_for_resources: bool = False
    answer: Literal["path", "b64"] = "path"
    embed_prompt: bool = False
    data_dir: Folder = "~/.local/share/reelserve"
    step_dump_dir: Folder | None = None
    keep: int = Field(default=256, ge=0)
    max_queue: int = Field(default=64, ge=1)
    deadline_s: float = Field(default=24 * 3600, gt=0)  # enough for 16 clips of over an hour each
    api_keys_env: str = Field(default=DEFAULT_KEYS_ENV, min_length=1)
    tenants: dict[TenantName, TenantSettings] = Field(default={})
    cors_origins: list[Origin] = Field(default=[])
    allowed_hosts: list[HostName] = Field(default=[])
    database: str | None = Field(default=None, min_length=1)
    storage: Location | None = None
    storage_options: dict[str, Any] = Field(default={})
    expire_after_s: float | None = Field(default=None, gt=0, le=1e10)
    signed_url_s: int = Field(default=3600, ge=2, le=365 * 24 * 3600)
    checkpoint_every_s: float | None = Field(default=30, gt=0, le=1e10)
    lease_s: float = Field(default=10, ge=2, le=3600)

    @field_validator("vlm", mode="before")
    @classmethod
    def _one_several_or_none(cls, value: Any) -> Any:
        return [] if value is None else value if isinstance(value, list) else [value]


def read_settings(args: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(dict(args))
    except ValidationError as error:
        raise SetupError(explain(error, Settings, "key")) from None
