"""Gives an outside engine the methods of `VlmEngine`. Cancelling a call closes its connections."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from deployments.outside_vlm.reply import Reply
from deployments.outside_vlm.request_body import request_body
from deployments.outside_vlm.server import RemoteModel, Server
from deployments.runtime.errors import EngineFailed
from deployments.settings.vlm import VlmSettings
from models.errors import Refused
from models.vlm import instructions
from models.vlm.chat import ChatMessage, ChatOutput, ChatRequest, SamplingParams, ScoreOutput


class OutsideEngine:
    alive = True  # replacing our replica would not mend the server

    def __init__(self, name: str, settings: VlmSettings) -> None:
        self._name, self._server = name, Server(settings)
        self._model: RemoteModel | None = None
        self._lacks: set[str] = set()  # of "vision" and "tools", as far as the server tells

    async def close(self) -> None:
        await self._server.close()

    async def stream(self, chat: ChatRequest) -> AsyncGenerator[ChatOutput]:
        """Each choice is a request of its own, because not every server has `n`."""
        results: asyncio.Queue[ChatOutput | Exception] = asyncio.Queue()
        tasks: list[asyncio.Task[None]] = []
        try:
            chat, body, warnings = await self._prepare(chat)
            tasks = [
                asyncio.create_task(self._choice(chat, body, i, results.put_nowait)) for i in range(chat.n)
            ]
            unfinished = chat.n
            while unfinished:
                if isinstance(chunk := await results.get(), Exception):
                    raise chunk
                if chunk.finish_info:
                    unfinished -= 1
                    chunk.warnings += warnings
                yield chunk
        except (EngineFailed, Refused):
            self._model = None  # the server may have been restarted with another
            raise
        finally:
            for task in tasks:
                task.cancel()

    async def choices(self, chat: ChatRequest) -> list[ChatOutput]:
        choices = [ChatOutput(index=index) for index in range(chat.n)]
        async with aclosing(self.stream(chat)) as chunks:
            async for chunk in chunks:
                choices[chunk.index].extend(chunk)
        return choices

    async def complete(self, chat: ChatRequest) -> ChatOutput:
        (choice,) = await self.choices(chat)
        return choice

    async def score(self, messages: list[ChatMessage], target: str, tenant: str | None = None) -> ScoreOutput:
        raise Refused("an outside engine cannot score a given reply; use a vlm entry with a source", "model")

    async def judge(self, messages: list[ChatMessage]) -> float:
        """The probability of yes rather than no, among the 20 likeliest first tokens."""
        greedy = SamplingParams(temperature=0)
        reply = await self.complete(
            ChatRequest(messages, greedy, 1, top_logprobs=20, thinking=False, settings_optional=True)
        )
        top = reply.tokens[0].top_logprobs if reply.tokens else ()
        yes, no = (
            sum(math.exp(token.logprob) for token in top if token.data.strip().lower() == word)
            for word in (b"yes", b"no")
        )
        if not yes + no:
            raise EngineFailed(
                "the outside engine cannot judge: neither Yes nor No is among its top_logprobs"
            )
        return yes / (yes + no)

    async def _prepare(self, chat: ChatRequest) -> tuple[ChatRequest, dict[str, Any], list[str]]:
        model, warnings = self._model or await self._discover(), []
        if "vision" in self._lacks and any(not isinstance(p, str) for m in chat.messages for p in m.parts):
            raise Refused("the outside engine's model reads no pictures; start it with --mmproj", "messages")
        if "tools" in self._lacks:
            if chat.tool_required:
                message = "the outside engine's chat template has no tools, so none can be required"
                raise Refused(f"{message}; use response_format", "tool_choice")
            if chat.tools:
                warnings.append("the outside engine's model does not call tools, so it answered in text")
            chat = replace(chat, tools=(), messages=instructions.tool_turns_as_text(chat.messages))
        seed = secrets.randbits(31) if chat.sampling.seed is None else chat.sampling.seed
        chat = replace(
            chat, messages=instructions.with_schema_shown(chat), sampling=replace(chat.sampling, seed=seed)
        )
        return chat, await asyncio.to_thread(request_body, chat, model), warnings

    async def _discover(self) -> RemoteModel:
        model = await self._server.find_model(self._name)
        known = await self._server.properties() if model.engine == "llamacpp" else {}
        has = {
            "vision": known.get("modalities", {}).get("vision"),
            "tools": known.get("chat_template_caps", {}).get("supports_tools"),
        }
        self._model, self._lacks = model, {name for name, present in has.items() if present is False}
        return model

    async def _choice(
        self, chat: ChatRequest, body: dict[str, Any], index: int, send: Callable[[Any], None]
    ) -> None:
        sampling, reply, start = chat.sampling.for_choice(index), Reply(chat, index), time.monotonic()
        try:
            async with aclosing(self._server.chunks(body | {"seed": sampling.seed})) as chunks:
                async for chunk in chunks:
                    output = reply.read(chunk)
                    if output.content or output.reasoning or output.tokens:
                        send(output)
            send(reply.finish(sampling, time.monotonic() - start))
        except Exception as error:
            send(error)
