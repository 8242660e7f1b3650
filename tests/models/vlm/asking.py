"""Short ways to write requests."""

import asyncio
import threading
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from models.vlm.chat import ChatMessage, ChatRequest, ImagePart, SamplingParams, VideoPart


def noise(seed, width=56, height=56):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def picture(seed, width=56, height=56, detail="auto"):
    return ImagePart(noise(seed, width, height), detail)


def video(times, duration, seed=0):
    return VideoPart([noise(seed + i) for i in range(len(times))], times, duration)


def user(*parts):
    return [ChatMessage("user", list(parts))]


def chat(*parts, tokens=8, **sampling):
    return ChatRequest(
        user(*parts), SamplingParams(**sampling), tokens, ignore_eos=True, top_logprobs=0, thinking=False
    )


def answer(engine, request):
    return asyncio.run(engine.complete(request))


def together(engine, requests):
    """The model waits until every request is queued, so that they overlap on a machine of any speed."""
    queued, all_queued, submit = [], threading.Event(), engine.scheduler.submit

    def submit_and_count(sequence):
        submit(sequence)
        queued.append(sequence)
        if len(queued) == len(requests):
            all_queued.set()

    def wait(*_):
        assert all_queued.wait(120), "a request never reached the scheduler"

    async def everything():
        return await asyncio.gather(*map(engine.complete, requests), return_exceptions=True)

    with (
        mock.patch.object(engine.scheduler, "submit", submit_and_count),
        engine._model.register_forward_pre_hook(wait),
    ):
        return asyncio.run(everything())


def streamed(engine, request):
    async def chunks():
        return [chunk async for chunk in engine.stream(request)]

    return asyncio.run(chunks())


def steer(model, tokenizer, text):
    """Makes the random model prefer to write `text` and then an end token, in one uncached answer."""
    script = iter(tokenizer.encode(text, add_special_tokens=False))

    def prefer(_, __, logits):
        logits[..., next(script, tokenizer.eos_token_id)] += 1000

    return model.lm_head.register_forward_hook(prefer)


def logprobs(reply):
    return [token.logprob for token in reply.tokens]


def assert_same(reply, other):
    assert reply.content == other.content
    assert logprobs(reply) == pytest.approx(logprobs(other), abs=1e-3)
