"""`enhance_prompt` and `best_of`: the first VLM rewrites a prompt, and picks among clips."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from deployments.generation.clip_writer import OutputFile
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.vlm_client import VlmClient, VlmClients
from deployments.ingress.middleware.errors import cause_of
from deployments.media.videos import sample_video
from models.errors import Refused
from models.vlm import tasks
from models.vlm.chat import FRAME_SIDE
from models.wire import Span

Generate = Callable[[ResolvedRequest], Awaitable[OutputFile]]


class VlmAssistant:
    def __init__(self, vlms: VlmClients) -> None:
        self._vlms = vlms

    def check(self, resolved: ResolvedRequest) -> None:
        """Before the request is queued."""
        count = resolved.fields.get("best_of", 1)
        resolved.items(count)
        for name, asked in (
            ("enhance_prompt", resolved.fields.get("enhance_prompt")),
            ("best_of", count > 1),
        ):
            if asked and not self._vlms.clients:
                raise Refused(f"{name} needs a VLM, and the configuration has vlm: null; omit it", name)

    async def clip(self, resolved: ResolvedRequest, generate: Generate) -> OutputFile:
        rewrite, choose = resolved.fields.get("enhance_prompt"), resolved.fields.get("best_of")
        if not (self._vlms.clients and (rewrite or choose)):
            return await generate(resolved)
        vlm, asked, start = self._vlms.find(None), resolved.spec.prompt, time.time()
        resolved = await _rewritten(vlm, resolved) if rewrite else resolved
        rewriting = Span("enhance_prompt", start, time.time())
        clip = (
            await _best(vlm, resolved.items(choose), asked, generate) if choose else await generate(resolved)
        )
        clip.report.effective["vlm"] = vlm.model.name
        if rewrite:
            clip.report.effective["original_prompt"] = asked
            clip.report.spans.append(rewriting)
        return clip


async def _rewritten(vlm: VlmClient, resolved: ResolvedRequest) -> ResolvedRequest:
    chat = tasks.rewriting(resolved.spec.prompt, resolved.picture, still=resolved.spec.num_frames == 1)
    prompt = tasks.rewritten(await _ask(vlm, "enhance_prompt", "complete", chat))
    if not prompt:
        return replace(
            resolved, warnings=[*resolved.warnings, "the VLM's rewrite was blank, so the prompt is as sent"]
        )
    spec, review = replace(resolved.spec, prompt=prompt), resolved.model.family.review
    stale = review(resolved.spec)
    return replace(
        resolved, spec=spec, warnings=[w for w in resolved.warnings if w not in stale] + review(spec)
    )


async def _best(
    vlm: VlmClient, requests: list[ResolvedRequest], prompt: str, generate: Generate
) -> OutputFile:
    """Each candidate is a request of its own, so free replicas share them and its seed alone remakes it."""

    async def candidate(resolved: ResolvedRequest) -> tuple[float, OutputFile]:
        clip = await generate(resolved)
        start, count = time.time(), vlm.model.judge_frames
        video = await asyncio.to_thread(
            lambda: sample_video(clip.video.read_bytes(), resolved.spec.fps, count, FRAME_SIDE["auto"])
        )
        score = await _ask(vlm, "best_of", "judge", tasks.judging(prompt, video))
        clip.report.add_span("best_of", start)
        return score, clip

    try:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(candidate(resolved)) for resolved in requests]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    results = [task.result() for task in running]
    _, best = max(results, key=lambda result: result[0])  # the first, in a tie
    best.report.spans = [span for _, clip in results for span in clip.report.spans]
    best.report.effective["candidates"] = [
        {"seed": resolved.spec.seed, "score": score}
        for resolved, (score, _) in zip(requests, results, strict=True)
    ]
    return best


async def _ask(vlm: VlmClient, field: str, method: str, question: object) -> Any:
    try:
        return await vlm.call(method, question)
    except Exception as error:
        if isinstance(cause := cause_of(error), Refused):
            raise Refused(f"{field}: the VLM cannot take this request: {cause}", field) from None
        raise
