"""The request that makes a job again. Its stored fields also hold values that no request may send."""

from collections.abc import Mapping
from typing import Any

from deployments.generation.tasks import EXTEND, SOURCE_AUDIO

CREATE, EDIT, EXTENSION, IMAGE = "/v1/videos", "/v1/videos/edits", "/v1/videos/extensions", "/v1/images/jobs"
_GRID_SIZE = {"width", "height", "resolution"}
_OUTPUT_SIZE = {"output_width", "output_height"}
SIZE_FIELDS = {"size", *_GRID_SIZE, *_OUTPUT_SIZE}


def route_of(request: Mapping[str, Any]) -> str:
    return request.get("route", EXTENSION if EXTEND in request["fields"] else CREATE)


def settings_of(request: Mapping[str, Any]) -> dict[str, Any]:
    """The fields to send to `route_of(request)`, beside the job's inputs."""
    fields, route = dict(request["fields"]), route_of(request)
    unwanted = _derived_sizes(request)
    if fields.get("noise_seed") == fields["seed"]:  # left out, it follows a changed seed
        unwanted.add("noise_seed")
    if fields.get("fit") == "match" and "width" not in unwanted:  # the config's, which a sent size overrode
        unwanted.add("fit")
    if route == IMAGE:
        unwanted |= {"num_frames", "fps", "audio"}
        fields |= request["image"]
    if route == EXTENSION:
        fields["seconds"] = fields.pop(EXTEND)
        # On this route `audio: false` mutes the source, but every job of a silent model is stored with it.
        if fields.pop(SOURCE_AUDIO, True) and not fields.get("audio"):
            unwanted.add("audio")
    if request["n"] > 1:
        fields["n"] = request["n"]
    return {name: value for name, value in fields.items() if name not in unwanted}


def _derived_sizes(request: Mapping[str, Any]) -> set[str]:
    """The size fields that came from `size` or from the input. The service will derive them again."""
    fields, sent = request["fields"], set(request.get("sent_sizes", ()))
    follows_input = route_of(request) in (EDIT, EXTENSION) or fields.get("fit") == "match"
    if follows_input and not sent & {"size", *_GRID_SIZE}:
        return SIZE_FIELDS - sent
    return _GRID_SIZE | (_OUTPUT_SIZE - sent) if "size" in fields else set()
