"""One timed request. The clock runs until the output's last byte is here."""

import base64
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from reelserve.bench.workload import Request, Workload
from reelserve.client.transport import ServiceError, Transport

MAX_ANSWER_BYTES = 2**31


@dataclass
class Exchange:
    request: Request
    seconds: float = 0
    answer: dict[str, Any] = field(default_factory=dict)  # without the output
    output: bytes = b""
    error: Exception | None = None


def send(transport: Transport, workload: Workload, request: Request) -> Exchange:
    fixture, exchange = request.fixture, Exchange(request)
    body = fixture.fields | {"seed": request.seed} | {k: v for k, v in workload.pins.items() if v}
    if not fixture.is_clip:  # in the spelling that other servers know too
        body |= {"size": f"{body.pop('width')}x{body.pop('height')}", "n": 1, "response_format": "b64_json"}
        body["num_inference_steps"] = body.pop("steps")
    if workload.step_dumps:
        body["step_dump"] = True
    began = time.perf_counter()
    try:
        route = "/v1/clips" if fixture.is_clip else "/v1/images/generations"
        answer = json.loads(_fetch(transport, "POST", route, body))
        if not isinstance(answer, dict):
            raise ValueError("it is no JSON object")
        exchange.output = _clip(transport, answer) if fixture.is_clip else _image(transport, answer)
        exchange.answer = answer
    except ServiceError as error:
        exchange.error = error
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OSError,
        RecursionError,
        httpx.InvalidURL,
    ) as error:
        exchange.error = ServiceError(f"the answer cannot be read: {type(error).__name__}: {error}")
    exchange.seconds = time.perf_counter() - began
    return exchange


def step_dump(transport: Transport, exchange: Exchange) -> bytes:
    return _fetch(transport, "GET", f"/v1/clips/{quote(str(exchange.answer.get('id')), safe='')}/steps")


def _clip(transport: Transport, answer: dict[str, Any]) -> bytes:
    if inline := answer.pop("video_b64", None):
        return base64.b64decode(inline)
    if url := answer.get("video_url"):
        return _follow(transport, url)
    path = Path(answer["video_path"])
    if not path.is_file() or path.stat().st_size > MAX_ANSWER_BYTES:
        raise ValueError("video_path is no clip on this machine, and there is no video_url")
    return path.read_bytes()


def _image(transport: Transport, answer: dict[str, Any]) -> bytes:
    if len(items := answer.pop("data")) != 1:
        raise ValueError(f"it has {len(items)} images, not 1")
    inline = items[0].pop("b64_json", None)
    answer.update(items[0])
    return base64.b64decode(inline) if inline else _follow(transport, items[0]["url"])


def _follow(transport: Transport, link: str) -> bytes:
    """Fetches a link, but only from the server under test, because the request carries the API key."""
    here, there = transport.address, transport.address.join(link)
    if (there.scheme, there.host, there.port) != (here.scheme, here.host, here.port):
        raise ValueError("the output's URL is on another server")
    return _fetch(transport, "GET", there)


def _fetch(transport: Transport, method: str, path: str | httpx.URL, body: Any = None) -> bytes:
    data = bytearray()
    with transport.stream(method, path, body) as answer:
        for chunk in answer.iter_bytes():
            data += chunk
            if len(data) > MAX_ANSWER_BYTES:
                raise ServiceError(f"the answer is over {MAX_ANSWER_BYTES:,} bytes")
    return bytes(data)
