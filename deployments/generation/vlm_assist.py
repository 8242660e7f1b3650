"""`enhance_prompt` and `best_of`: the first VLM rewrites a prompt, and picks among clips."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from deployments.generation.clip_writer import Clip
from deployments.generation.resolve import Order
from deployments.generation.vlm_client import VlmClient, Vlms
from deployments.ingress.middleware.errors import cause_of
from deployments.media.videos import sample_video
from models.errors import Refused
from models.vlm import tasks
from models.vlm.chat import FRAME_SIDE
from models.wire import Span

Generate = Callable[[Order], Awaitable[Clip]]


class Assistant:
    def __init__(self, vlms: Vlms) -> None:
        self._vlms = vlms

    def check(self, order: Order) -> None:
        """Before the request is queued."""
        count = order.fields.get("best_of", 1)
        order.items(count)
        for name, asked in (("enhance_prompt", order.fields.get("enhance_prompt")), ("best_of", count > 1)):
            if asked and not self._vlms.clients:
                raise Refused(f"{name} needs a VLM, and the configuration has vlm: null; omit it", name)

    async def clip(self, order: Order, generate: Generate) -> Clip:
        rewrite, choose = order.fields.get("enhance_prompt"), order.fields.get("best_of")
        if not (self._vlms.clients and (rewrite or choose)):
            return await generate(order)
        vlm, asked, start = self._vlms.find(None), order.spec.prompt, time.time()
        order = await _rewritten(vlm, order) if rewrite else order
        rewriting = Span("enhance_prompt", start, time.time())
        clip = await _best(vlm, order.items(choose), asked, generate) if choose else await generate(order)
        clip.report.effective["vlm"] = vlm.model.name
        if rewrite:
            clip.report.effective["original_prompt"] = asked
            clip.report.spans.append(rewriting)
        return clip


async def _rewritten(vlm: VlmClient, order: Order) -> Order:
    chat = tasks.rewriting(order.spec.prompt, order.picture, still=order.spec.num_frames == 1)
    prompt = tasks.rewritten(await _ask(vlm, "enhance_prompt", "complete", chat))
    if not prompt:
        return replace(
            order, warnings=[*order.warnings, "the VLM's rewrite was blank, so the prompt is as sent"]
        )
    spec, review = replace(order.spec, prompt=prompt), order.model.family.review
    stale = review(order.spec)
    return replace(order, spec=spec, warnings=[w for w in order.warnings if w not in stale] + review(spec))


async def _best(vlm: VlmClient, orders: list[Order], prompt: str, generate: Generate) -> Clip:
    """Each candidate is a request of its own, so free replicas share them and its seed alone remakes it."""

    async def candidate(order: Order) -> tuple[float, Clip]:
        clip = await generate(order)
        start, count = time.time(), vlm.model.judge_frames
        video = await asyncio.to_thread(
            lambda: sample_video(clip.video.read_bytes(), order.spec.fps, count, FRAME_SIDE["auto"])
        )
        score = await _ask(vlm, "best_of", "judge", tasks.judging(prompt, video))
        clip.report.add_span("best_of", start)
        return score, clip

    try:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(candidate(order)) for order in orders]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    results = [task.result() for task in running]
    _, best = max(results, key=lambda result: result[0])  # the first, in a tie
    best.report.spans = [span for _, clip in results for span in clip.report.spans]
    best.report.effective["candidates"] = [
        {"seed": order.spec.seed, "score": score} for order, (score, _) in zip(orders, results, strict=True)
    ]
    return best


async def _ask(vlm: VlmClient, field: str, method: str, question: object) -> Any:
    try:
        return await vlm.call(method, question)
    except Exception as error:
        if isinstance(cause := cause_of(error), Refused):
            raise Refused(f"{field}: the VLM cannot take this request: {cause}", field) from None
        raise
