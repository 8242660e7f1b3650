"""What crosses between the deployments: API keys, cancels, progress, request ids and metrics."""

import json
import time

from deployments.runtime import metrics
from tests.http import test_keys as keys
from tests.http import test_preemption as preemption
from tests.http import test_scheduling as scheduling
from tests.http.calls import SMALL, clips_in_progress, completed, make_clip, submit, until
from tests.service.jobs.helpers import METRICS_EVERY_S, notes
from tests.service.jobs.probes import metric
from tests.service.support import processes_named

test_a_key_sees_only_its_own = keys.test_a_key_sees_only_its_own
test_a_full_queue_refuses_and_delete_frees_it = scheduling.test_a_full_queue_refuses_and_delete_frees_it
test_a_disconnect_stops_the_steps = scheduling.test_a_disconnect_stops_the_steps
test_a_large_body_is_refused_before_it_is_sent = scheduling.test_a_large_body_is_refused_before_it_is_sent
test_a_deadline_ends_a_request_and_a_job = scheduling.test_a_deadline_ends_a_request_and_a_job
test_a_request_decodes_while_another_denoises = scheduling.test_a_request_decodes_while_another_denoises
test_either_replica_streams_a_jobs_events = scheduling.test_either_replica_streams_a_jobs_events
test_an_interrupted_clip_on_two_ranks = preemption.test_an_interrupted_clip_is_the_undisturbed_one


def test_a_cancel_at_any_moment_leaves_the_ranks_in_step(stunts):
    """With quick steps, some cancels land while one rank has begun a step and the other has not."""
    ranks = set(processes_named(stunts, "Rank"))
    request, deadline_s, during_steps = scheduling.ENDLESS | {"prompt": "quickstep"}, 0.02, 0
    while during_steps < 100:
        steps = len(notes(stunts, "step"))
        answer = stunts.http.post("/v1/clips", json=request, headers={"X-Deadline-Seconds": str(deadline_s)})
        assert answer.status_code == 504
        # The deadline drifts around the time that this machine takes to reach the first steps.
        reached = len(notes(stunts, "step")) > steps
        during_steps += reached
        deadline_s *= 0.99 if reached else 1.2
    until(lambda: not clips_in_progress(stunts))
    make_clip(stunts, **SMALL)
    (stunts.notes / "step").unlink()
    scheduling.assert_denoiser_is_free(stunts)
    assert set(processes_named(stunts, "Rank")) == ranks


def test_only_the_stages_load_torch_and_each_loads_only_its_own_weights(stunts):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    def modules(process):
        loads = (stunts.notes / f"modules-{process.pid}.jsonl").read_text().splitlines()
        return [name for load in loads for name in json.loads(load)]

    for name in ("Ingress", "ServeController", ":Denoiser"):
        assert {has_torch(process) for process in processes_named(stunts, name)} == {False}, name
    for name, own in {"TextEncoder": "text_encoder", "Rank": "transformer", "VaeDecoder": "vae"}.items():
        assert {(has_torch(p), *modules(p)) for p in processes_named(stunts, name)} == {(True, own)}, name


def test_one_request_id_is_in_every_stages_log(stunts):
    job = completed(stunts, submit(stunts, headers={"X-Request-ID": "take-17"}))
    drawn = stunts.http.post("/v1/clips", json={"prompt": "a", **SMALL}).headers["x-request-id"]
    assert job["request_id"] == "take-17"
    logs = stunts.folder / "session_latest/logs/serve"
    for stage in ("Ingress", "TextEncoder", "Denoiser", "VaeDecoder"):
        for name in ("take-17", drawn):
            until(lambda: any(name in log.read_text() for log in logs.glob(f"replica_*{stage}*")))  # noqa: B023


def test_prometheus_has_every_metric(stunts):
    completed(stunts, submit(stunts))
    time.sleep(4 * METRICS_EVERY_S)  # by now, Ray has dropped a gauge that was set only once
    for each in set(metrics.ALL) - {metrics.RETRIES}:  # the fault tests see that one
        for series in each.series:
            until(lambda: metric(stunts, series) is not None)  # noqa: B023
    count = metrics.STAGE_SECONDS.series[2]
    assert until(lambda: metric(stunts, count, 'stage="denoise"', 'model="stunts"')) >= 1
