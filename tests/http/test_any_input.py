"""Schemathesis on the served OpenAPI schema. This service has no VLM, so no generated URL is fetched."""

import collections

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from deployments.generation.input_files import MEDIA_FIELDS
from tests.http.calls import SMALL, TIMEOUT_S, completed, make_idle, submit

EXAMPLES = settings(
    max_examples=15,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
# Random text in these is refused at the door, so valid requests leave them out to get further.
NAMES = ("model", "model_revision", "dtype", "quant", "scheduler", "size", "input_reference", "lora")
NAMES += ("boundary_ratio", "strength", "fit", "crf", "two_stage", *MEDIA_FIELDS)
WORK = SMALL | {"num_frames": 1, "n": 1, "output_width": 32, "output_height": 32}


def tamed(body, mode):
    """Keeps whatever would run small, and away from the family's stunts."""
    if not isinstance(body, dict) or "prompt" not in body:
        return body
    dropped = ("seconds", "num_inference_steps", "num_outputs_per_prompt", *NAMES)
    if mode is GenerationMode.POSITIVE:
        body = {name: value for name, value in body.items() if name not in dropped}
    small = {name: value for name, value in WORK.items() if name != "seed" and type(body.get(name)) is int}
    if isinstance(body["prompt"], str):
        small["prompt"] = body["prompt"].replace("crash", "").replace("huge", "")
    return body | small | ({"steps": 2} if body.get("steps") is None else {})


def test_no_generated_request_gets_a_5xx(stunts):
    schema = schemathesis.openapi.from_dict(stunts.http.get("/openapi.json").json())
    statuses = collections.Counter()

    def fuzz(operation, mode):
        make_idle(stunts)  # earlier requests may have filled the queue
        job = completed(stunts, submit(stunts)) if "{video_id}" in operation.path else None

        @EXAMPLES
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            case.body = tamed(case.body, mode)
            if job and statuses.total() % 2:
                case.path_parameters["video_id"] = job["id"]
            answer = case.call(
                base_url=stunts.url, headers={"Authorization": "Bearer ann"}, timeout=TIMEOUT_S
            )
            statuses[answer.status_code] += 1
            assert answer.status_code < 500 and b"Traceback" not in answer.content[:2000], answer.content

        call()

    for operation in (found.ok() for found in schema.get_all_operations()):
        fuzz(operation, GenerationMode.POSITIVE)
        if operation.body or operation.query:
            fuzz(operation, GenerationMode.NEGATIVE)
    assert min(statuses[200], statuses[400], statuses[404]) > 10, statuses
