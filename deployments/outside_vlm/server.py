"""The HTTP calls to an outside engine, and what each way of failing means for our caller."""

import contextlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from deployments.runtime.errors import EngineFailed
from deployments.settings.vlm import VlmSettings
from models.errors import Refused, SetupError

MAX_REPLY_BYTES = 2**27
_CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class RemoteModel:
    id: str
    engine: str  # its `owned_by`, such as "vllm", "sglang" or "llamacpp"


class Server:
    def __init__(self, settings: VlmSettings) -> None:
        self._key = os.environ.get(settings.api_key_env, "").strip() if settings.api_key_env else ""
        if settings.api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise SetupError(f"vlm.api_key_env: set {settings.api_key_env} to the engine's key, in ASCII")
        self._timeout_s = settings.timeout_s
        self._http = httpx.AsyncClient(
            base_url=settings.url or "",
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout_s, connect=min(settings.timeout_s, _CONNECT_TIMEOUT_S)),
            # An idle connection may be closed just as it is reused, and a POST cannot be sent again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def find_model(self, name: str) -> RemoteModel:
        """The server's model of that name, or else its only one."""
        async with self._request("GET", "models") as response:
            if response.status_code in (404, 405, 501):
                return RemoteModel(name, "")
            await self._raise_for_status(response)
            listed = {each["id"]: each.get("owned_by") for each in json.loads(await _body(response))["data"]}
        if name not in listed and len(listed) != 1:
            served = ", ".join(map(str, listed))[:300] or "nothing"
            raise EngineFailed(f"the outside engine serves {served}; set vlm.name to one of them", down=True)
        found = name if name in listed else next(iter(listed))
        return RemoteModel(found, str(listed[found]))

    async def properties(self) -> dict[str, Any]:
        """What llama.cpp's server says about its model. The route is beside `/v1`."""
        async with self._request("GET", str(self._http.base_url.join("../props"))) as response:
            return json.loads(await _body(response)) if response.is_success else {}

    async def chunks(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """A completion's chunks. If the server does not stream, there is one: the whole completion."""
        async with self._request("POST", "chat/completions", json=body) as response:
            await self._raise_for_status(response)
            async for text in _events(response):
                chunk = json.loads(text)
                if chunk.get("error") or chunk.get("object") == "error":
                    raise EngineFailed(f"the outside engine failed: {self._message(text)}")
                yield chunk

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        try:
            with expecting_openai_format():
                async with self._http.stream(method, path, **options) as response:
                    yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = str(error) or "it did not accept a connection in time"
            raise EngineFailed(f"the outside engine cannot be reached: {cause}", down=True) from None
        except httpx.TimeoutException:
            message = f"the outside engine sent nothing for {self._timeout_s:g} s (vlm.timeout_s)"
            raise EngineFailed(message, 504) from None
        except httpx.HTTPError as error:
            raise EngineFailed(f"the outside engine's answer broke off: {type(error).__name__}") from None

    async def _raise_for_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        status = response.status_code
        if status in (401, 403):
            raise EngineFailed("the outside engine refused our key; check vlm.api_key_env", down=True)
        message = self._message(await _body(response))
        if status in (400, 413, 422, 501):
            raise Refused(f"the outside engine refused the request: {message}")
        passed_on = status if status in (429, 503) else 502
        raise EngineFailed(f"the outside engine answered {status}: {message}", passed_on)

    def _message(self, body: bytes) -> str:
        text = body.decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            error = json.loads(text)
            text = str(error.get("error", error)["message"])
        return " ".join((text.replace(self._key, "[key]") if self._key else text)[:500].split())


@contextlib.contextmanager
def expecting_openai_format() -> Iterator[None]:
    """Around code that reads a reply, whose shape is the server's to get wrong."""
    try:
        yield
    except Refused:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EngineFailed("the outside engine's answer is not in OpenAI's format; check vlm.url") from None


async def _bounded(response: httpx.Response) -> AsyncIterator[bytes]:
    size = 0
    async for data in response.aiter_bytes():
        if (size := size + len(data)) > MAX_REPLY_BYTES:
            raise EngineFailed(f"the outside engine's answer is over {MAX_REPLY_BYTES // 2**20} MiB")
        yield data


async def _body(response: httpx.Response) -> bytes:
    return b"".join([data async for data in _bounded(response)])


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    if "event-stream" not in response.headers.get("content-type", ""):
        yield await _body(response)
        return
    # Not `aiter_lines`, which also breaks at characters that a JSON string may hold, such as U+2028.
    rest = b""
    async for data in _bounded(response):
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (text := line[5:].strip()):
                if text == b"[DONE]":
                    return
                yield text
