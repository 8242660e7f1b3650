"""A `vlm` entry with a `url`: llama.cpp's real server, and a stand-in that refuses, fails and hangs."""

import contextlib
import http.server
import json
import os
import pickle
import shutil
import threading
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, ValidationError

from deployments.ingress.schemas.chat import ChatFields
from deployments.outside_vlm.request_body import request_body
from deployments.outside_vlm.server import RemoteModel
from deployments.runtime.errors import EngineFailed
from deployments.settings.vlm import VlmSettings
from deployments.tenants.tenant import EVERYONE, Tenant
from reelserve.ports import free_port
from tests.http.calls import make_clip
from tests.http.chatting import ask, body, media, turn
from tests.http.llama_server import KEY, llama_server
from tests.http.server import serving

TOOLS = [{"type": "function", "function": {"name": "now"}}]


class Verdict(BaseModel):
    colour: Literal["red", "blue"]


def delta(reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": reason}]}


class StandIn(http.server.BaseHTTPRequestHandler):
    """Answers with the server's `status` and `script`: chunks, raw bytes, or "hang"."""

    def do_GET(self):
        self._start(200, "application/json")
        self.wfile.write(json.dumps({"data": [{"id": "theirs", "owned_by": self.server.engine}]}).encode())

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._start(self.server.status, "text/event-stream")
        for step in self.server.script:
            if step == "hang":
                self.rfile.read(1)  # returns when the caller closes the connection
                self.server.hung_up.set()
            else:
                event = (
                    step if isinstance(step, bytes) else f"data: {json.dumps(step, ensure_ascii=False)}\n\n"
                )
                self.wfile.write(event if isinstance(event, bytes) else event.encode())

    def _start(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    program = os.environ.get("REELSERVE_TEST_LLAMA_SERVER") or shutil.which("llama-server")
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("ENGINE_KEY", KEY)
        stand_in = cleanup.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn))
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        cleanup.callback(stand_in.shutdown)
        ours = {"url": f"http://127.0.0.1:{stand_in.server_port}/v1", "api_key_env": "ENGINE_KEY"}
        vlms = [ours | {"name": name} for name in ("plain", "vllm")] + [
            ours | {"name": "impatient", "timeout_s": 1},
            ours | {"name": "keyless", "api_key_env": "NO_SUCH_KEY"},
            {"name": "gone", "url": f"http://127.0.0.1:{free_port()}"},
        ]
        if program:
            url = cleanup.enter_context(llama_server(program, folder))
            vlms = [{"url": url, "api_key_env": "ENGINE_KEY"}, {"name": "locked-out", "url": url}, *vlms]
        args = {"models": [{"source": "demo"}], "vlm": vlms, "data_dir": str(folder / "data")}
        service = cleanup.enter_context(serving(args))
        service.stand_in, service.has_llama = stand_in, bool(program)
        yield service


@pytest.fixture
def llama(service):
    if not service.has_llama:
        pytest.skip("llama-server is not installed; .ci/services provides it")
    return service


@pytest.fixture
def scripted(service):
    def scripted(*script, status=200, model="plain", parts=("Hi",), **fields):
        engine = "vllm" if model == "vllm" else "someone"
        vars(service.stand_in).update(script=script, status=status, engine=engine, hung_up=threading.Event())
        return ask(service, *parts, model=model, **fields)

    return scripted


def test_llama_chats_about_our_media_streamed_or_not(llama):
    fields = {"model": "vlm", "temperature": 0, "logprobs": True, "top_logprobs": 2}
    parts = media("still.heic"), media("three_frames.mp4"), "What is this?"  # it can decode neither itself
    whole, text_only = ask(llama, *parts, **fields), ask(llama, parts[-1], **fields)
    assert whole.usage.prompt_tokens > text_only.usage.prompt_tokens + 4 * 4
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (8, "length")
    assert {len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content} == {2}
    chunks = ask(llama, *parts, **fields, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.choices[0].message.content != ""
    assert ask(llama, *parts, **fields).usage.prompt_tokens_details.cached_tokens > 0


def test_llama_follows_a_schema_in_each_choice(llama):
    fields = {"model": "vlm", "messages": [turn("Which?")], "response_format": Verdict, "seed": 1, "n": 2}
    choices = llama.openai.chat.completions.parse(**fields, max_tokens=200).choices
    assert [type(choice.message.parsed) for choice in choices] == [Verdict] * 2


def test_llama_rewrites_and_judges(llama):
    effective = make_clip(llama, seed=5, best_of=2, enhance_prompt=True)["effective"]
    assert effective["vlm"] == "vlm" and effective["prompt"] != effective["original_prompt"]
    assert all(0 < candidate["score"] < 1 for candidate in effective["candidates"])


def test_what_llama_cannot_do_is_refused(llama):
    assert "does not call tools" in ask(llama, "Hi", model="vlm", tools=TOOLS).warnings[0]
    with pytest.raises(openai.BadRequestError, match="none can be required"):
        ask(llama, "Hi", model="vlm", tools=TOOLS, tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="refused the request: .*context"):  # noqa: RUF043
        ask(llama, "x" * 3000, model="vlm", stream=True)
    with pytest.raises(openai.BadRequestError, match="cannot score"):
        llama.openai.post("/score", body=body("Hi", model="vlm") | {"target": "Yes"}, cast_to=object)
    with pytest.raises(openai.InternalServerError, match="api_key_env"):
        ask(llama, "Hi", model="locked-out")


def test_a_call_in_pieces_is_joined_and_the_engine_gets_our_request(service, scripted):
    pieces = [{"name": "now", "arguments": "{"}, {"arguments": "}"}]
    script = [delta(tool_calls=[{"index": 0, "function": piece}]) for piece in pieces]
    fields = {"tools": TOOLS, "tool_choice": "required", "extra_body": {"top_k": 0}, "model": "vllm"}
    reply = scripted(delta(content="a\u2028b"), *script, delta("stop"), parts=[media("cmyk.jpg")], **fields)
    choice, asked = reply.choices[0], service.stand_in.asked
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "a\u2028b")
    assert choice.message.tool_calls[0].function.to_dict() == {"name": "now", "arguments": "{}"}
    assert (asked["model"], asked["top_k"], asked["seed"]) == ("theirs", -1, reply.effective["seed"])
    assert asked["tool_choice"]["function"] == {"name": "now"} and asked["cache_salt"]
    assert asked["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png")


def test_no_tenant_can_match_anothers_prompt_in_the_engines_cache():
    def sent(engine, tenant):
        chat = ChatFields(messages=[turn("Hi")]).chat([], tenant)
        return request_body(chat, RemoteModel("theirs", engine))

    ann, bob = Tenant("ann", one_of=2), Tenant("bob", one_of=2)
    reused = [sent("llamacpp", tenant)["cache_prompt"] for tenant in (ann, None, EVERYONE)]
    assert reused == [False, False, True]
    assert len({sent("vllm", tenant)["cache_salt"] for tenant in (ann, ann, bob, None, None)}) == 4


HELLO = delta("stop", content="Hello")


@pytest.mark.parametrize(
    ("script", "fields", "status", "said"),
    [
        ([b'{"error": {"message": "too long"}}'], {"status": 400}, 400, "refused the request: too long"),
        ([f"bad {KEY}".encode()], {"status": 500}, 502, r"answered 500: bad \[key\]"),
        ([], {"status": 429}, 429, "answered 429"),
        ([], {"status": 307}, 502, "answered 307"),
        ([{"error": {"message": "no memory"}}], {}, 502, "failed: no memory"),
        ([delta(content="Hel")], {}, 502, "ended early"),
        ([b"data: <html>\n\n"], {}, 502, "not in OpenAI's format"),
        ([delta(content=5)], {}, 502, "not in OpenAI's format"),
        ([HELLO], {"response_format": {"type": "json_object"}}, 502, "does not follow response_format"),
        ([HELLO], {"tools": TOOLS, "tool_choice": "required"}, 502, "no tool call"),
        ([HELLO], {"logprobs": True}, 502, "no log-probabilities"),
        ([HELLO], {"extra_body": {"min_p": 0.1}}, 400, "min_p is not in OpenAI's API"),
        (["hang"], {"model": "impatient"}, 504, "sent nothing for 1 s"),
        ([], {"model": "keyless"}, 500, "set NO_SUCH_KEY"),
        ([], {"model": "gone"}, 502, "cannot be reached"),
    ],
    ids=range(15),
)
def test_each_failure_names_its_cause_and_the_next_request_works(scripted, script, fields, status, said):
    with pytest.raises(openai.APIStatusError, match=said) as caught:
        scripted(*script, **fields)
    assert caught.value.status_code == status
    assert scripted(HELLO).choices[0].message.content == "Hello"


def test_a_stream_that_breaks_raises_and_leaving_one_hangs_up(service, scripted):
    with pytest.raises(openai.APIError, match="ended early"):
        list(scripted(delta(content="Hel"), stream=True))
    with scripted(delta(content="Hel"), "hang", stream=True) as stream:
        next(stream)
    assert service.stand_in.hung_up.wait(60)


def test_an_engine_that_is_down_shows_in_health_without_failing_the_service(service):
    with pytest.raises(openai.InternalServerError):
        ask(service, "Hi", model="gone")
    health = service.http.get("/health")
    assert health.status_code == 200 and "cannot be reached" in health.json()["stages"]["Vlm-gone"]["error"]
    sent = pickle.loads(pickle.dumps(EngineFailed("slow", 504, down=True)))  # as Ray sends it
    assert (str(sent), sent.status, sent.down) == ("slow", 504, True)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"url": "127.0.0.1:8001"}, "http"),
        ({"url": "http://ann:secret@127.0.0.1"}, "api_key_env"),
        ({"url": "http://127.0.0.1", "source": "a/b"}, "source does not apply"),
        ({"url": "http://127.0.0.1", "gpus": 1}, "gpus does not apply"),
        ({"api_key_env": "KEY"}, "add url"),
    ],
    ids=range(5),
)
def test_a_key_that_would_be_ignored_is_refused(keys, said):
    with pytest.raises(ValidationError, match=said):
        VlmSettings(**keys)
