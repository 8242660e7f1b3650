"""`enhance_prompt` and `best_of`: the first VLM rewrites a prompt, and picks among results."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from deployments.generation.resolve import ResolvedRequest
from deployments.generation.vlm_client import VlmClient, VlmClients
from deployments.generation.writers import OutputFile
from deployments.media.costs import PICTURE_BYTES_PER_PIXEL, VIDEO_BYTES_PER_PIXEL
from deployments.media.pictures import load_picture
from deployments.media.videos import sample_video
from deployments.runtime.budgets import CODECS
from models.errors import Refused
from models.vlm import assist_prompts
from models.vlm.chat import FRAME_SIDE, ChatRequest, VideoPart, downscale
from models.wire import Span

Generate = Callable[[ResolvedRequest], Awaitable[OutputFile]]
OnScore = Callable[[int, float], None]  # takes a candidate's seed and score


class VlmAssistant:
    def __init__(self, vlms: VlmClients) -> None:
        self._vlms = vlms

    def check(self, request: ResolvedRequest) -> None:
        """Refuses, before the request is queued, what `generate` could not do."""
        best_of = request.fields.get("best_of", 1)
        request.with_consecutive_seeds(best_of)  # raises if the last seed is too large
        needs_vlm = {"enhance_prompt": request.fields.get("enhance_prompt"), "best_of": best_of > 1}
        for name, asked in needs_vlm.items():
            if asked and not self._vlms.clients:
                raise Refused(f"{name} needs a VLM, and the configuration has vlm: null; omit it", name)

    async def generate(
        self, request: ResolvedRequest, generate_one: Generate, on_score: OnScore
    ) -> OutputFile:
        """Calls `generate_one` once, or once for each `best_of` candidate."""
        enhance, best_of = request.fields.get("enhance_prompt"), request.fields.get("best_of")
        if not (self._vlms.clients and (enhance or best_of)):
            return await generate_one(request)
        vlm, original_prompt, start = self._vlms.find(None), request.spec.prompt, time.time()
        request = await _enhance_prompt(vlm, request) if enhance else request
        enhancing = Span("enhance_prompt", start, time.time())
        if best_of:
            output = await _best_of(
                vlm, request.with_consecutive_seeds(best_of), original_prompt, generate_one, on_score
            )
        else:
            output = await generate_one(request)
        output.report.effective["vlm"] = vlm.model.name
        if enhance:
            output.report.effective["original_prompt"] = original_prompt
            output.report.spans.append(enhancing)
        return output


async def _enhance_prompt(vlm: VlmClient, request: ResolvedRequest) -> ResolvedRequest:
    def question() -> ChatRequest:
        picture = stored.load().frames[0] if stored else None
        return assist_prompts.rewrite_request(
            request.spec.prompt, picture, still=request.spec.num_frames == 1
        )

    stored = request.inputs.find("image") if request.inputs else None
    pixels = stored.condition.width * stored.condition.height if stored else 0
    chat = await CODECS.run(PICTURE_BYTES_PER_PIXEL * pixels, question)
    prompt = assist_prompts.rewritten_prompt(await _ask(vlm, "enhance_prompt", "complete", chat))
    if not prompt:
        warning = "the VLM's rewrite was blank, so the prompt is as sent"
        return replace(request, warnings=[*request.warnings, warning])
    # The family's warnings can depend on the prompt, so replace them with those for the new one.
    spec, review = replace(request.spec, prompt=prompt), request.model.family.review
    outdated = review(request.spec)
    warnings = [warning for warning in request.warnings if warning not in outdated] + review(spec)
    return replace(request, spec=spec, warnings=warnings)


async def _best_of(
    vlm: VlmClient, candidates: list[ResolvedRequest], prompt: str, generate_one: Generate, on_score: OnScore
) -> OutputFile:
    """Each candidate is a separate request, so replicas share the work and its seed alone reproduces it."""

    async def generate_and_score(request: ResolvedRequest) -> tuple[float, OutputFile]:
        output = await generate_one(request)
        start = time.time()
        size = VIDEO_BYTES_PER_PIXEL * math.prod(request.output_size) + output.size
        video = await CODECS.run(size, partial(_frames_to_judge, request, output, vlm.model.judge_frames))
        score = await _ask(vlm, "best_of", "judge", assist_prompts.judge_messages(prompt, video))
        output.report.add_span("best_of", start)
        on_score(request.spec.seed, score)
        return score, output

    try:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(generate_and_score(request)) for request in candidates]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    results = [task.result() for task in running]
    _, best = max(results, key=lambda result: result[0])  # the first wins a tie
    best.report.spans = [span for _, output in results for span in output.report.spans]
    best.report.effective["candidates"] = [
        {"seed": request.spec.seed, "score": score}
        for request, (score, _) in zip(candidates, results, strict=True)
    ]
    return best


def _frames_to_judge(request: ResolvedRequest, output: OutputFile, count: int) -> VideoPart:
    side = FRAME_SIDE["auto"]
    if request.image_format:
        return VideoPart([downscale(load_picture(output.path.read_bytes()), side)], times=[0.0], duration=0.0)
    return sample_video(output.path.read_bytes(), request.spec.fps, count, side)


async def _ask(vlm: VlmClient, field: str, method: str, question: object) -> Any:
    try:
        return await vlm.call(method, question)
    except Refused as error:
        raise Refused(f"{field}: the VLM cannot take this request: {error}", field) from None
