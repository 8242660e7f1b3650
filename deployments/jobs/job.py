"""A job as it is stored, and as the API shows it. docs/compatibility.md describes the stored form."""

import dataclasses
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from deployments.generation.input_files import InputFile, as_fields
from deployments.generation.resolve import ImageFormat, ResolvedRequest
from deployments.ingress.schemas.clips import ClipFields
from deployments.ingress.schemas.images import DEFAULT_QUALITY
from deployments.jobs.repeat import route_of, settings_of
from deployments.scheduling.ticket import Priority
from models.spec import GUIDANCE_FIELDS, SCHEDULE_FIELDS

FORMAT = 2  # the version of `request`, `state` and `result`. Jobs of a newer one are left alone
UNFINISHED = ("queued", "in_progress")
DELETED = "deleted"  # hidden, and kept until its files are gone
INPUT_PREFIX = "input-"  # of its input files' names
ID = re.compile(r"video_[0-9a-f]{40}")
Kind = Literal["clip", "image"]


def new_id() -> str:
    return f"video_{time.time_ns():016x}{secrets.token_hex(12)}"  # sorts by age


def new_holder() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Job:
    owner: str
    request: dict[str, Any]
    idempotency_key: str | None = None
    id: str = field(default_factory=new_id)
    format: int = FORMAT
    status: str = "queued"
    created_at: float = field(default_factory=time.time)
    completed_at: float | None = None
    expires_at: float | None = None
    holder: str | None = None  # the id of the current lease; only its holder may update the job
    lease_until: float = 0
    starts: int = 0  # how often it has begun to run
    state: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    kind: Kind = "clip"

    @property
    def folder(self) -> str:
        return f"videos/{self.id}"

    @property
    def model(self) -> str:
        return self.request.get("fields", {}).get("model", "")

    @property
    def priority(self) -> Priority:
        return self.request["fields"].get("priority", "normal")

    @property
    def file_format(self) -> str:
        return self.request.get("image", self.request["fields"]).get("output_format", "mp4")

    @property
    def image_format(self) -> ImageFormat | None:
        image = self.request.get("image")
        return image and ImageFormat(self.file_format, image.get("output_compression", DEFAULT_QUALITY))

    @property
    def runs(self) -> int:
        """How many clips it denoises, counting the candidates of `best_of` and an extension's parts."""
        request = self.request
        return request["n"] * request["fields"].get("best_of", 1) * request.get("generations", 1)

    @property
    def inputs(self) -> dict[str, Any]:
        """Its media fields as another request would send them, to use the same files."""
        return as_fields(
            InputFile(source={"id": self.id, "variant": "input", "index": index}, **entry)
            for index, entry in enumerate(self.request.get("inputs", ()))
        )

    def view(self, root: str = "") -> dict[str, Any]:
        """OpenAI's video object, with our additions. `root` is the service's route prefix."""
        fields, state = self.request["fields"], self.state
        width, height = (fields.get(f"output_{side}", fields[side]) for side in ("width", "height"))
        frames = self.request.get("frames", fields["num_frames"])
        view = {
            "id": self.id,
            "object": "video",
            "model": fields["model"],
            "status": self.status,
            "progress": 100 if self.status == "completed" else state.get("progress", 0),
            "created_at": int(self.created_at),
            "completed_at": self.completed_at and int(self.completed_at),
            "expires_at": self.expires_at and int(self.expires_at),
            "prompt": fields["prompt"],
            "size": f"{width}x{height}",
            "seconds": f"{round(frames / fields['fps'], 4):g}",
            "remixed_from_video_id": None if "generations" in self.request else self.request.get("source"),
            "format": self.file_format,
            "kind": self.kind,
            "route": route_of(self.request),
            "settings": settings_of(self.request),
            "inputs": self.inputs,
            "error": self.result.get("error"),
            "n": self.request["n"],
            "seed": fields["seed"],
            "priority": self.priority,
            "metadata": self.request["metadata"],
            "request_id": self.request["request_id"],
            "stage": state.get("stage", "queue") if self.status in UNFINISHED else None,
            "phase": state.get("phase", "queue") if self.status in UNFINISHED else None,
            "revised_prompt": state.get("revised_prompt"),
            "scores": [{"seed": seed, "score": score} for seed, score in state.get("scores", ())],
            "resumed_from_step": state.get("resumed_from_step"),
            "step": state.get("step", 0),
            "steps": state.get("steps", fields["steps"]),
            "waiting_for": state.get("waiting_for"),
            "warnings": self.request["warnings"],
        }
        clips = [
            {"index": k, "video_url": f"{root}/v1/videos/{self.id}/content?index={k}", **clip["report"]}
            for k, clip in enumerate(self.result.get("clips", ()))
        ]
        first = {name: value for name, value in clips[0].items() if name != "index"} if clips else {}
        return view | first | {"clips": clips}


def fields_to_store(resolved: ResolvedRequest) -> dict[str, Any]:
    """The request with its seed and every default written out, so that a new config cannot change it."""
    lacking = {*GUIDANCE_FIELDS, "flow_shift", *SCHEDULE_FIELDS} - resolved.model.card.settings
    spec = {
        name: value
        for name, value in dataclasses.asdict(resolved.spec).items()
        if value is not None and name in ClipFields.model_fields and name not in lacking
    }
    return spec | dict(resolved.fields) | {"model": resolved.model.name, "priority": resolved.ticket.priority}
