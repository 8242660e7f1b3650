import asyncio
import json

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.testclient import TestClient

from deployments.ingress.middleware.api_keys import ApiKeys, owner_of
from deployments.ingress.middleware.caller import CallerMiddleware, caller_of
from deployments.ingress.middleware.errors import add_error_handlers
from deployments.runtime.errors import ApiError
from models.errors import SetupError

ANN = {"Authorization": "Bearer ann"}


@pytest.fixture(params=["", "/prefix"])
def http(request, monkeypatch):
    monkeypatch.setenv("KEYS", "ann, bob")
    app = FastAPI()
    add_error_handlers(app)
    app.add_middleware(CallerMiddleware, keys=ApiKeys("KEYS"), deadline_s=60)
    app.get("/health")(lambda: "ok")

    @app.get("/v1/whoami")
    def whoami(request: Request):
        return caller_of(request).owner

    @app.post("/v1/clips")
    async def wait():
        await asyncio.Event().wait()

    @app.post("/v1/stream")
    async def stream():
        async def pieces():
            yield "data: 1\n\n"
            await asyncio.Event().wait()

        return StreamingResponse(pieces(), media_type="text/event-stream")

    @app.post("/v1/down")
    def down():
        raise ApiError(503, "down")

    return TestClient(app, f"http://127.0.0.1{request.param}", root_path=request.param)


def test_a_key_names_its_owner_and_health_needs_none(http):
    assert http.get("/health").status_code == 200
    # Stored jobs and clips are filed under this value, so it must never change.
    assert http.get("/v1/whoami", headers=ANN).json() == "037954ff6d5183ef3f40df301ef78c5a"
    assert http.get("/v1/whoami", headers={"Authorization": "bearer bob"}).json() == owner_of(b"bob")
    for header in (b"", b"Bearer", b"Bearer an", b"Bearer ann,", b"Basic ann", b"ann", "Bearer é".encode()):
        answer = http.get("/v1/whoami", headers={"Authorization": header})
        assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")
    assert "the API key is missing" in http.post("/v1/clips").json()["error"]


def test_deadlines_end_answers_and_streams(http):
    soon = ANN | {"X-Deadline-Seconds": "0.05"}
    answer = http.post("/v1/clips", headers=soon)
    assert answer.status_code == 504 and "deadline of 0.05 s" in answer.json()["error"]
    last = http.post("/v1/stream", headers=soon).text.rpartition("data: ")[2]
    assert json.loads(last)["error"]["code"] == "deadline_exceeded"
    for wrong in ("0", "61", "nan", "soon"):
        assert http.post("/v1/clips", headers=ANN | {"X-Deadline-Seconds": wrong}).status_code == 400
    assert http.post("/v1/down", headers=ANN).headers["Retry-After"] == "5"


def test_an_open_service_warns_beyond_loopback(monkeypatch):
    monkeypatch.delenv("REELSERVE_API_KEYS", raising=False)
    keys = ApiKeys("REELSERVE_API_KEYS")
    assert [keys.warning(host) for host in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    assert all("NO API KEYS" in keys.warning(host) for host in ("0.0.0.0", "::", "studio.example"))
    monkeypatch.setenv("REELSERVE_API_KEYS", "ann")
    assert ApiKeys("REELSERVE_API_KEYS").warning("0.0.0.0") is None


def test_a_named_variable_that_is_empty_does_not_open_the_service():
    with pytest.raises(SetupError, match="api_keys_env: NO_SUCH_KEYS is empty"):
        ApiKeys("NO_SUCH_KEYS")
