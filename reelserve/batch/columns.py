"""Which of a table's column names are request fields."""

import difflib
import re
from typing import Any

from deployments.ingress.schemas.clips import ClipFields


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    return schema.get("anyOf", [schema])[0]


# Each field's JSON schema. The service's own is used, so that a new request field is a column at once.
FIELDS: dict[str, dict[str, Any]] = {
    **{name: _without_null(each) for name, each in ClipFields.model_json_schema()["properties"].items()},
    "n": {"type": "integer"},
    "size": {"type": "string"},
    "seconds": {"type": "number"},
    "output_format": {"type": "string"},
    "output_compression": {"type": "integer"},
}
# The names that the command's options and the OpenAI routes have for some fields.
_ALIASES = {
    "frames": "num_frames",
    "format": "output_format",
    "num_inference_steps": "steps",
    "num_outputs_per_prompt": "n",
}
# What other tools call these fields. They are only suggested, since the column may mean something else.
_SUGGESTIONS = {
    "cfg": "guidance_scale",
    "cfgscale": "guidance_scale",
    "guidance": "guidance_scale",
    "negative": "negative_prompt",
    "sampler": "scheduler",
    "duration": "seconds",
    "picture": "image",
    "imagepath": "image",
    "lastframe": "last_image",
    "reference": "reference_images",
    "denoisingstrength": "strength",
    "text": "prompt",
    "caption": "prompt",
}


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


_BY_SPELLING = {_squeezed(name): _ALIASES.get(name, name) for name in (*FIELDS, *_ALIASES)}


def field_of(column: str) -> str | None:
    """Letter case, spaces, hyphens and underscores do not count: "Negative Prompt" is `negative_prompt`."""
    return _BY_SPELLING.get(_squeezed(column))


def similar_field(column: str) -> str | None:
    """The field that a column may have been meant as."""
    name = _squeezed(column[:100])
    close = difflib.get_close_matches(name, _BY_SPELLING, n=1, cutoff=0.75)
    return _SUGGESTIONS.get(name) or (_BY_SPELLING[close[0]] if close else None)
