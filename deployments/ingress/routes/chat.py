"""`/v1/chat/completions` and `/v1/score`: the routes of the vision-language models."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse
from starlette.types import Receive, Scope, Send

from deployments.generation.admission import Admission
from deployments.generation.vlm_client import VlmClients
from deployments.ingress.answers.chat import ChatCompletion, ChatCompletionChunk, Score
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.body import read_json
from deployments.ingress.chat_media import MessageReader
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.openapi import errors, event_answer, openapi_body
from deployments.ingress.schemas.chat import ChatFields, ScoreFields
from deployments.ingress.schemas.chat_responses import Completion, scored
from deployments.ingress.schemas.chat_tools import check_enforced
from deployments.media.sources import MediaFetcher
from deployments.settings.service import Settings
from deployments.tenants.usage import AddSeconds, UsageMeter
from models.vlm.chat import ChatOutput


class _EventStream(EventSourceResponse):
    """Runs `cleanup` when the response ends. A generator's `finally` misses clients that leave early."""

    def __init__(self, events: AsyncIterator[bytes], cleanup: ExitStack) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"})
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await super().__call__(scope, receive, send)


def _metered(piece: ChatOutput, add_seconds: AddSeconds) -> ChatOutput:
    if piece.finish_info:
        add_seconds({"vlm": piece.finish_info.model_s})
    return piece


def router(vlms: VlmClients, settings: Settings, usage: UsageMeter) -> APIRouter:
    reader = MessageReader(MediaFetcher(settings.media))
    routes = APIRouter(lifespan=reader.running, responses=errors(OpenAiError))
    admission = Admission(settings.max_queue)  # a separate queue, because clips take far longer

    @routes.post(
        "/v1/chat/completions",
        openapi_extra=openapi_body(ChatFields),
        response_model=ChatCompletion,
        responses=event_answer(ChatCompletionChunk, OpenAiError),
    )
    async def chat_completion(request: Request) -> Response:
        """Chat about text, pictures and video."""
        fields = await read_json(request, ChatFields)
        vlm = vlms.find(fields.model)
        caller = caller_of(request)
        with ExitStack() as cleanup:
            cleanup.enter_context(admission.slot(caller.tenant))
            if fields.tools:  # compiling many schemas takes long enough to hold up other requests
                await asyncio.to_thread(check_enforced, fields.offered_tools, fields.tool_required)
            messages = await reader.read(request, fields.messages, vlm.model.settings, cleanup)
            chat = fields.chat(messages, caller.tenant)
            completion = Completion(vlm.model.name, fields, chat)
            with usage.request(caller.owner, vlm.model.name, "chat") as add_seconds:
                if not fields.stream:
                    choices = await vlm.call("choices", chat)
                    return JSONResponse(completion.whole([_metered(each, add_seconds) for each in choices]))
                first, rest = await vlm.stream(chat)
            cleanup.callback(rest.cancel)
            pieces = (_metered(piece, add_seconds) async for piece in rest)
            return _EventStream(completion.events(_metered(first, add_seconds), pieces), cleanup.pop_all())

    @routes.post("/v1/score", openapi_extra=openapi_body(ScoreFields), response_model=Score)
    async def score(request: Request) -> Response:
        """The log-probability of `target`, exactly as written, as the start of the reply."""
        fields = await read_json(request, ScoreFields)
        vlm = vlms.find(fields.model)
        with admission.slot(caller_of(request).tenant), ExitStack() as cleanup:
            messages = await reader.read(request, fields.messages, vlm.model.settings, cleanup)
            with usage.request(caller_of(request).owner, vlm.model.name, "chat") as add_seconds:
                output = await vlm.call("score", messages, fields.target, caller_of(request).owner)
                add_seconds({"vlm": output.model_s})
            return JSONResponse(scored(vlm.model.name, output))

    return routes
