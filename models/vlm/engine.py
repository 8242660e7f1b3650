"""A loaded vision-language model behind four async calls. Cancelling a call stops its work."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import torch

from models.errors import Refused
from models.vlm.chat import Chat, Message, Reply, Score
from models.vlm.jobs import Answer, Job, Scoring, Verdict
from models.vlm.prompt import ModelInputs, Prompter
from models.vlm.sampler import with_defaults
from models.vlm.scheduler import Scheduler
from models.vlm.vocabulary import Vocabulary


class VlmEngine:
    def __init__(
        self,
        model: Any,
        processor: Any,
        max_context: int = 32768,
        max_batch: int = 16,
        max_batch_tokens: int = 65536,
        threads: int | None = None,
    ) -> None:
        self._model = model
        if threads:
            torch.set_num_threads(threads)
        text_config = model.config.get_text_config()
        self._context = min(max_context, getattr(text_config, "max_position_embeddings", max_context))
        self._vocabulary_size = text_config.vocab_size
        self._vocabulary = Vocabulary(processor)
        self._prompter = Prompter(model, processor, self._vocabulary)
        ends = model.generation_config.eos_token_id
        self._ends = {*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id} - {
            None
        }
        # Prompts are prepared while the model works on others.
        self._preparer = ThreadPoolExecutor(1, "vlm-prompts")
        self.scheduler = Scheduler(model, max_batch, max_batch_tokens)
        self._thread = threading.Thread(target=self.scheduler.run, name="vlm-model", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self.scheduler.broken

    def close(self) -> None:
        self._preparer.shutdown()
        self.scheduler.submit(None)
        self._thread.join()

    async def stream(self, chat: Chat) -> AsyncGenerator[Reply]:
        """Pieces of the answer; the last has the `ending`. A slow reader gets fewer, longer pieces."""
        job, results = await self._submit(lambda: self._answer(chat))
        try:
            piece = Reply()
            while piece.ending is None:
                piece = await _take(results)
                while not results.empty():
                    piece.extend(await _take(results))
                yield piece
        finally:
            job.done = True

    async def complete(self, chat: Chat) -> Reply:
        reply = Reply()
        async with aclosing(self.stream(chat)) as pieces:
            async for piece in pieces:
                reply.extend(piece)
        return reply

    async def score(self, messages: list[Message], target: str) -> Score:
        """How likely `target`, exactly as written, is as the start of the reply."""

        def prepare() -> Job:
            if not (tokens := self._vocabulary.encode(target)):
                raise Refused("target is empty; send the reply to score", "target")
            return Scoring(self._prompt(messages, False, len(tokens), "target"), tokens, self._vocabulary)

        return await self._result(prepare)

    async def judge(self, messages: list[Message]) -> float:
        """The probability that the model answers the question with yes rather than no."""
        return await self._result(lambda: Verdict(self._prompt(messages, False), self._vocabulary))

    def _answer(self, chat: Chat) -> Job:
        if any(not 0 <= token < self._vocabulary_size for token in chat.sampling.logit_bias):
            raise Refused(f"logit_bias takes token ids from 0 to {self._vocabulary_size - 1}", "logit_bias")
        prompt = self._prompt(chat.messages, chat.thinking, chat.max_tokens or 1, "max_tokens")
        chat = replace(
            chat,
            sampling=with_defaults(chat.sampling, self._model.generation_config),
            max_tokens=chat.max_tokens or self._context - len(prompt.ids),
        )
        return Answer(prompt, chat, self._vocabulary, self._ends, self._model)

    def _prompt(
        self, messages: list[Message], thinking: bool | None, more: int = 1, param: str = ""
    ) -> ModelInputs:
        prompt = self._prompter.build(messages, thinking)
        counts = f"the prompt has {len(prompt.ids)} tokens and the model's context holds {self._context}"
        room = self._context - len(prompt.ids)
        if room < 1:
            raise Refused(f"{counts}; send less text, or fewer pictures or frames", "messages")
        if room < more:
            raise Refused(f"{counts}, which leaves {room} for {param}, not {more}", param)
        return prompt

    async def _submit(self, prepare: Callable[[], Job]) -> tuple[Job, asyncio.Queue[Any]]:
        loop = asyncio.get_running_loop()
        job = await loop.run_in_executor(self._preparer, prepare)
        results: asyncio.Queue[Any] = asyncio.Queue()

        def send(result: Any) -> None:
            try:
                loop.call_soon_threadsafe(results.put_nowait, result)
            except RuntimeError:  # the caller's loop has closed
                job.done = True

        job.send = send
        self.scheduler.submit(job)
        return job, results

    async def _result(self, prepare: Callable[[], Job]) -> Any:
        job, results = await self._submit(prepare)
        try:
            return await _take(results)
        finally:
            job.done = True


async def _take(results: asyncio.Queue[Any]) -> Any:
    result = await results.get()
    if isinstance(result, Exception):
        raise result
    return result
