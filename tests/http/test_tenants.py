"""Tenants: their keys, queue, priority and usage, and the routes that came with them."""

import asyncio
import contextlib
import json
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

from deployments.generation.service import GenerationService
from deployments.ingress.middleware.api_keys import owner_of, owner_of_tenant
from deployments.jobs.database import open_database
from deployments.jobs.job import Job
from deployments.jobs.table import JobTable
from deployments.scheduling.ticket import Ticket
from reelserve.client import Client, ServiceError
from reelserve.config import application
from tests.http.calls import (
    PROMPT,
    SMALL,
    clips_in_progress,
    completed,
    files_under,
    job_when,
    make_clip,
    submit,
    until,
)
from tests.http.examples import run_examples
from tests.http.server import serving
from tests.http.test_stored_jobs import FORMAT_1
from tests.manual import ROOT
from tests.service.jobs.helpers import MAX_QUEUE, holding, stunt_config

CLIP = {"prompt": PROMPT, **SMALL}
IMAGE = CLIP | {"num_frames": 1}
ROUTES = {"/v1/clips": CLIP, "/v1/videos": CLIP, "/v1/images/generations": IMAGE}
ART = {"art": {"keys_env": "ART_KEYS", "weight": 3, "max_priority": "high"}}


def key(name):
    return {"Authorization": f"Bearer {name}"}


def used(service, name="ann"):
    """Summed over the days, since a test may run across midnight."""
    requests, seconds = Counter(), Counter()
    for entry in service.http.get("/v1/usage", headers=key(name)).json()["data"]:
        assert entry["requests"] == sum(entry["requests_by_kind"].values())
        requests.update(entry["requests_by_kind"])
        seconds.update(entry["stage_seconds"])
    return requests, seconds


@pytest.fixture
def tickets(monkeypatch):
    """The ticket of each request that is run."""
    seen, generate = [], GenerationService.generate

    def noting(self, request, *more, **named):
        seen.append(request.ticket)
        return generate(self, request, *more, **named)

    monkeypatch.setattr(GenerationService, "generate", noting)
    return seen


def test_a_plain_key_is_moved_into_a_tenant_and_retired_and_nothing_is_lost(tmp_path, monkeypatch):
    def start(plain, **args):
        return serving(application(stunt_config(tmp_path, **args))["args"], plain)

    def make_results(service, name):
        service.http.headers.update(key(name))
        jobs[name] = completed(service, submit(service, headers={"Idempotency-Key": name}))
        image = service.http.post("/v1/images/generations", json=IMAGE | {"response_format": "url"}).json()
        paths.extend([jobs[name]["video_url"], make_clip(service, **SMALL)["video_url"]])
        paths.append(httpx.URL(image["data"][0]["url"]).path)

    jobs, paths = {}, []
    with start(["secret-1", "bob"]) as service:
        make_results(service, "secret-1")
    monkeypatch.setenv("ART_KEYS", "secret-1 secret-2")
    with start(["bob"], tenants=ART) as service:
        make_results(service, "secret-2")
    monkeypatch.setenv("ART_KEYS", "secret-3")
    with start(["bob"], tenants=ART) as service:
        service.http.headers.update(key("secret-3"))
        for path in paths:
            codes = [
                service.http.get(path, headers=key(n)).status_code for n in ("secret-3", "bob", "secret-1")
            ]
            assert codes == [200, 404, 401], path
        assert len(service.http.get("/v1/videos").json()["data"]) == 2
        for name, job in jobs.items():
            assert submit(service, headers={"Idempotency-Key": name})["id"] == job["id"]
            assert service.http.get(job["signed_url"], headers={"Authorization": ""}).status_code == 200
            assert service.http.delete(f"/v1/videos/{job['id']}").status_code == 200
        assert used(service, "secret-3")[0] == {"clips": 2, "images": 2, "jobs": 2}
        assert not used(service, "bob")[0]
    assert not [
        path for path in files_under(tmp_path / "data") if b"secret-" in bytes(path) + path.read_bytes()
    ]


def test_priority_is_limited_reported_and_given_to_the_scheduler(start_stunts, monkeypatch, tickets):
    monkeypatch.setenv("ART_KEYS", "ann")
    monkeypatch.setenv("BULK_KEYS", "bob")
    service = start_stunts(["ann"], tenants=ART | {"bulk": {"keys_env": "BULK_KEYS", "max_priority": "low"}})
    for route, body in ROUTES.items():
        refusal = service.http.post(route, json=body | {"priority": "normal"}, headers=key("bob"))
        assert refusal.status_code == 400 and "max_priority is low for the tenant bulk" in refusal.text
        answer = service.http.post(route, json=body | {"priority": "high"}).json()
        if route == "/v1/videos":
            answer = completed(service, answer)
            assert answer["priority"] == "high"
        assert answer["effective"]["priority"] == "high"
    assert [replace(t, arrived=0) for t in tickets] == [Ticket(owner_of_tenant("art"), 3, "high", 0)] * 3
    assert submit(service)["priority"] == "normal"
    assert submit(service, headers=key("bob"))["priority"] == "low"
    assert used(service, "bob")[0] == {"jobs": 1}


def test_a_stored_job_gets_todays_weight_and_passes_anothers_backlog(start_stunts, monkeypatch, tickets):
    monkeypatch.setenv("ART_KEYS", "ann")
    service = start_stunts(["bob"], tenants=ART, max_queue=1)
    table = JobTable(open_database(None, service.args["data_dir"]))
    with holding(service, "step-1"):
        for name in ["bob"] * 5 + ["ann"]:
            asyncio.run(table.add(Job(owner_of(name.encode()), FORMAT_1, created_at=123)))
        until(lambda: Ticket(owner_of_tenant("art"), 3, "normal", 123) in tickets)
        assert len(tickets) <= 3
    table.close()


def test_a_full_queue_refuses_only_the_key_that_filled_it(stunts):
    with ThreadPoolExecutor(3) as threads, holding(stunts, "step-1"):
        for _ in range(MAX_QUEUE):
            submit(stunts)
        for route, body in ROUTES.items():
            assert stunts.http.post(route, json=body).status_code == 429
        others = [
            threads.submit(stunts.http.post, route, json=ROUTES[route], headers=key("bob"))
            for route in ("/v1/clips", "/v1/images/generations")
        ]
        until(lambda: len(clips_in_progress(stunts)) == MAX_QUEUE + 2 or any(o.done() for o in others))
        assert stunts.http.post("/v1/videos", json=CLIP, headers=key("bob")).status_code == 429
    assert [other.result().status_code for other in others] == [200, 200]


def test_usage_divides_a_batch_and_leaves_out_the_queue(stunts):
    images = stunts.http.post("/v1/images/generations", json=IMAGE | {"n": 4}).json()
    assert images["effective"]["batch_size"] == 4
    requests, seconds = used(stunts)
    assert requests == {"images": 1} and "queue" not in seconds
    assert seconds["denoise"] == pytest.approx(images["stage_ms"]["denoise"] / 1000, abs=1e-4)
    job = completed(stunts, submit(stunts))
    more = used(stunts)[1]["denoise"] - seconds["denoise"]
    assert more == pytest.approx(job["stage_ms"]["denoise"] / 1000, abs=1e-4)
    assert stunts.http.get("/v1/usage?until=2001-01-01").json()["data"] == []
    for query, said in (("since=today", "YYYY-MM-DD"), ("since=2002-01-01&until=2001-01-01", "after until")):
        answer = stunts.http.get(f"/v1/usage?{query}")
        assert answer.status_code == 400 and said in answer.text


def test_a_clip_does_not_wait_for_the_database_and_another_replica_sees_its_usage(stunts, start_stunts):
    other = start_stunts(["ann"])
    with contextlib.closing(sqlite3.connect(stunts.notes / "data/jobs.sqlite")) as database:
        database.execute("BEGIN IMMEDIATE")  # no other connection can write now
        for service in (stunts, stunts, other):
            make_clip(service, **SMALL)
    until(lambda: used(other)[0] == {"clips": 3})
    assert used(stunts) == used(other)


def test_chat_is_counted_and_each_model_has_its_own_health(tiny_vlm):
    messages, seconds = [{"role": "user", "content": "Hello"}], 0
    chat = {"messages": messages, "max_tokens": 3}
    score = "/v1/score", {"messages": messages, "target": "Yes"}
    for route, body in (*(("/v1/chat/completions", chat | {"stream": s}) for s in (False, True)), score):
        assert tiny_vlm.http.post(route, json=body).status_code == 200
        earlier, seconds = seconds, used(tiny_vlm)[1]["vlm"]
        assert seconds > earlier
    assert tiny_vlm.http.post("/v1/chat/completions", json=chat | {"max_tokens": 10**5}).status_code == 400
    with Client(tiny_vlm.url) as client:
        assert sum(entry["requests"] for entry in client.usage()) == 3
        whole = client.health()
        model, vlm = (client.health(whole[kind][0]["name"]) for kind in ("models", "vlms"))
        assert (model["status"], len(model["stages"]), model["vlms"]) == ("ok", 3, [])
        assert (vlm["status"], len(vlm["stages"]), vlm["models"]) == ("ok", 1, [])
        with pytest.raises(ServiceError, match="there is no model 'a&b'; served: demo"):
            client.health("a&b")


def test_a_vlm_that_cannot_load_fails_only_its_own_health(start_stunts, tmp_path):
    (folder := tmp_path / "no-weights").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))
    service = start_stunts(vlm={"source": str(folder), "name": "broken"})
    service.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hello"}]})
    until(lambda: service.http.get("/health?model=broken").status_code == 500)
    assert [service.http.get(path).status_code for path in ("/health", "/health?model=stunts")] == [200, 200]


def test_the_status_filter_holds_across_pages(stunts):
    def listed(status):
        query, ids = {"status": status, "limit": 1, "order": "asc"}, []
        while True:
            page = stunts.http.get("/v1/videos", params=query).json()
            assert all(job["status"] == status for job in page["data"])
            ids += [job["id"] for job in page["data"]]
            if not page["has_more"]:
                return ids
            query["after"] = page["last_id"]

    done = [completed(stunts, submit(stunts))["id"] for _ in range(2)]
    with holding(stunts, "step-1"):
        running = job_when(stunts, submit(stunts), lambda job: job["step"] == 1)["id"]
        assert listed("in_progress") == [running]
        queued = [submit(stunts)["id"] for _ in range(2)]
        assert [listed(status) for status in ("completed", "queued", "failed")] == [done, queued, []]
        with Client(stunts.url, "ann") as client:
            assert [job.id for job in client.jobs("queued")] == queued[::-1]
    refusal = stunts.http.get("/v1/videos?status=done")
    assert refusal.status_code == 400 and "status must be 'queued', 'in_progress'" in refusal.text


def test_a_signed_url_gives_one_clip_without_a_key_until_the_job_is_deleted(stunts):
    job = submit(stunts, n=2)
    assert job["signed_url"] is None
    job, other = completed(stunts, job), completed(stunts, submit(stunts))
    del stunts.http.headers["Authorization"]
    for clip, link in zip(job["clips"], job["signed_urls"], strict=True):
        video = stunts.http.get(clip["video_url"], headers=key("ann")).content
        assert stunts.http.get(link).content == video
        assert stunts.http.get(link, headers={"Range": "bytes=4-9"}).content == video[4:10]
        assert stunts.http.head(link).headers["Content-Length"] == str(len(video))
    url = httpx.URL(job["signed_url"])
    changes = {"index": 1, "expires": int(url.params["expires"]) + 1, "signature": "é"}
    changed = [url.copy_set_param(*change) for change in changes.items()]
    for wrong in (*changed, url.path, str(url).replace(job["id"], other["id"])):
        answer = stunts.http.get(wrong)
        assert (answer.status_code, answer.json()["error"]["code"]) == (403, "invalid_signature")
    assert stunts.http.get(url.copy_set_param("variant", "steps")).status_code == 400
    assert stunts.http.delete(url).status_code == 405
    stunts.http.delete(f"/v1/videos/{job['id']}", headers=key("ann"))
    assert stunts.http.get(url).status_code == 404


def test_the_manuals_example_and_the_command_line(start_stunts, monkeypatch, tmp_path):
    for name in ("ART_KEYS", "REELSERVE_API_KEY"):
        monkeypatch.setenv(name, "ann")
    service = start_stunts(["ann"], tenants=ART)
    (folder := tmp_path / "work").mkdir()
    run_examples(ROOT / "docs/tenants.md", service, folder)
    assert [job["priority"] for job in service.http.get("/v1/videos").json()["data"]] == ["low", "high"]
    assert used(service)[0] == {"jobs": 2}
