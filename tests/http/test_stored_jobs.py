"""Jobs that another service has put in the database."""

import asyncio

import pytest

from deployments.ingress.middleware.api_keys import owner_of
from deployments.jobs.database import open_database
from deployments.jobs.executor import MAX_STARTS
from deployments.jobs.job import Job
from deployments.jobs.table import JobTable
from tests.http.calls import SMALL, completed, ended, job_when, make_clip

# A request as release 0.1 stores it. Never change this: every later release must run it.
FORMAT_1 = {
    "fields": {
        **{"model": "stunts", "task": "t2v", "prompt": "a red circle", "width": 32, "height": 32},
        **{"num_frames": 5, "fps": 8.0, "steps": 2, "guidance_scale": 3.0, "seed": 7, "noise_seed": 7},
        **{"audio": False, "lora": {}, "step_dump": False, "acceleration": "exact"},
    },
    **{"n": 1, "checkpoint": "demo", "warnings": [], "metadata": None},
    **{"request_id": "old", "deadline_s": 3600, "digest": None},
}


@pytest.fixture
def store(stunts):
    """Stores a job as another service on this database would have."""
    engine = open_database(None, str(stunts.notes / "data"))

    def store(starts=0, checkpoint="demo", **fields):
        request = FORMAT_1 | {"checkpoint": checkpoint, "fields": FORMAT_1["fields"] | fields}
        job = Job(owner_of(b"ann"), request, format=1, starts=starts)
        asyncio.run(JobTable(engine).add(job, None))
        return {"id": job.id}

    yield store
    engine.dispose()


def test_jobs_of_other_services_run_or_say_why_not(stunts, store):
    unserved, unfit = store(model="elsewhere"), store(lora={"ink": 1.0})
    plain, swapped, deadly = store(), store(checkpoint="older"), store(starts=MAX_STARTS)
    expected = make_clip(stunts, "a red circle", fps=8, guidance_scale=3, **SMALL)["video_sha256"]
    assert completed(stunts, plain)["video_sha256"] == expected
    assert completed(stunts, swapped)["warnings"] == [
        "the job was accepted for older, but stunts is now demo"
    ]
    assert "the ingress died 5 times" in ended(stunts, deadly)["error"]["message"]
    for job, said in ((unserved, "no model 'elsewhere'"), (unfit, "no lora 'ink'")):
        now = job_when(stunts, job, lambda now: now["waiting_for"])
        assert now["status"] == "queued" and said in now["waiting_for"]
        assert stunts.http.delete(f"/v1/videos/{job['id']}").status_code == 200


def test_a_job_is_not_taken_by_a_model_whose_source_is_its_models_name(stunts, store):
    now = job_when(stunts, store(model="demo"), lambda now: now["waiting_for"] or now["completed_at"])
    assert now["status"] == "queued" and "no model 'demo'" in now["waiting_for"]
