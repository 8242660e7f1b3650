"""One entry of the config's `tenants`."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, field_validator

from deployments.scheduling.ticket import Priority
from deployments.settings.base import Section


def _name(name: str) -> str:
    if not (0 < len(name) <= 64 and name.isprintable() and name == name.strip()):
        raise ValueError("a tenant's name is 1 to 64 printable characters, with no space at either end")
    return name


TenantName = Annotated[str, AfterValidator(_name)]


class TenantSettings(Section):
    UNSUPPORTED: ClassVar[dict[str, str]] = dict.fromkeys(
        ("key", "keys"), "put the keys in an environment variable, and name it in keys_env"
    )

    keys_env: str
    weight: float = Field(default=1, ge=0.001, le=1e6)
    max_queued: int | None = Field(default=None, ge=1)
    max_priority: Priority = "normal"

    @field_validator("keys_env", mode="before")
    @classmethod
    def _names_a_variable(cls, value: object) -> object:
        """The refusal does not quote the value, which may be a key that was pasted here by mistake."""
        if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value)):
            raise ValueError("give the name of an environment variable, such as STUDIO_KEYS, not the keys")
        return value
