"""The field `resolution`, for models that make a few named sizes and nothing in between."""

from collections.abc import Mapping
from typing import Any

from deployments.planning.served_models import ServedModel
from models.errors import Refused

_SIZE_FIELDS = ("resolution", "width", "height")


def named_size(model: ServedModel, *sources: Mapping[str, Any]) -> dict[str, Any]:
    """All three size fields, from the first source that has any of them. Empty for other models."""
    given = ({key: source[key] for key in _SIZE_FIELDS if key in source} for source in sources)
    asked, sizes = next(filter(None, given), {}), model.card.resolutions
    if not sizes:
        if "resolution" in asked:
            raise Refused(f"{model.name} has no named resolutions; send width and height", "resolution")
        return {}
    for name, (width, height) in sizes.items():
        size = {"resolution": name, "width": width, "height": height}
        if asked.items() <= size.items():
            return size
    valid = " or ".join(f"{name} ({width}x{height})" for name, (width, height) in sizes.items())
    wrong = " with ".join(f"{key} {value!r}" for key, value in asked.items())
    raise Refused(
        f"{model.name} makes {valid}, not {wrong}; output_width and output_height resize the result",
        next(iter(asked)),
    )
