"""The entry point to a loaded VLM: async `stream`, `complete`, `score` and `judge`.

The model runs on a thread of its own. Cancelling a call stops its work.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import torch

from models.errors import Refused
from models.vlm.chat import ChatMessage, ChatOutput, ChatRequest, ScoreOutput
from models.vlm.input_processor import InputProcessor, ModelInputs
from models.vlm.scheduler import BatchScheduler
from models.vlm.sequences import ChatSequence, ScoreSequence, VlmSequence, YesNoSequence
from models.vlm.token_sampler import with_defaults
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
        self._input_processor = InputProcessor(model, processor, self._vocabulary)
        eos_ids = model.generation_config.eos_token_id
        self._eos_ids = {
            *(eos_ids if isinstance(eos_ids, list) else [eos_ids]),
            processor.tokenizer.eos_token_id,
        } - {None}
        # A second thread tokenizes and preprocesses new prompts while the model decodes.
        self._preparer = ThreadPoolExecutor(1, "vlm-prompts")
        self.scheduler = BatchScheduler(model, max_batch, max_batch_tokens)
        self._thread = threading.Thread(target=self.scheduler.run, name="vlm-model", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self.scheduler.broken

    def close(self) -> None:
        self._preparer.shutdown()
        self.scheduler.submit(None)
        self._thread.join()

    async def stream(self, chat: ChatRequest) -> AsyncGenerator[ChatOutput]:
        """Yields the completion in chunks. Chunks that a slow reader has not yet taken are joined."""
        sequence, results = await self._submit(lambda: self._chat_sequence(chat))
        try:
            chunk = ChatOutput()
            while chunk.finish_info is None:
                chunk = await _take(results)
                while not results.empty():
                    chunk.extend(await _take(results))
                yield chunk
        finally:
            sequence.done = True

    async def complete(self, chat: ChatRequest) -> ChatOutput:
        reply = ChatOutput()
        async with aclosing(self.stream(chat)) as chunks:
            async for chunk in chunks:
                reply.extend(chunk)
        return reply

    async def score(self, messages: list[ChatMessage], target: str) -> ScoreOutput:
        """The log-probability of each token of `target`, exactly as written, as the start of the reply."""

        def prepare() -> VlmSequence:
            if not (tokens := self._vocabulary.encode(target)):
                raise Refused("target is empty; send the reply to score", "target")
            return ScoreSequence(
                self._prompt(messages, False, len(tokens), "target"), tokens, self._vocabulary
            )

        return await self._result(prepare)

    async def judge(self, messages: list[ChatMessage]) -> float:
        """The probability that the model answers the question with yes rather than no."""
        return await self._result(lambda: YesNoSequence(self._prompt(messages, False), self._vocabulary))

    def _chat_sequence(self, chat: ChatRequest) -> VlmSequence:
        if any(not 0 <= token < self._vocabulary_size for token in chat.sampling.logit_bias):
            raise Refused(f"logit_bias takes token ids from 0 to {self._vocabulary_size - 1}", "logit_bias")
        prompt = self._prompt(chat.messages, chat.thinking, chat.max_tokens or 1, "max_tokens")
        chat = replace(
            chat,
            sampling=with_defaults(chat.sampling, self._model.generation_config),
            max_tokens=chat.max_tokens or self._context - len(prompt.ids),
        )
        return ChatSequence(prompt, chat, self._vocabulary, self._eos_ids, self._model)

    def _prompt(
        self, messages: list[ChatMessage], thinking: bool | None, reply_tokens: int = 1, param: str = ""
    ) -> ModelInputs:
        prompt = self._input_processor.build(messages, thinking)
        counts = f"the prompt has {len(prompt.ids)} tokens and the model's context holds {self._context}"
        room = self._context - len(prompt.ids)
        if room < 1:
            raise Refused(f"{counts}; send less text, or fewer pictures or frames", "messages")
        if room < reply_tokens:
            raise Refused(f"{counts}, which leaves {room} for {param}, not {reply_tokens}", param)
        return prompt

    async def _submit(self, prepare: Callable[[], VlmSequence]) -> tuple[VlmSequence, asyncio.Queue[Any]]:
        loop = asyncio.get_running_loop()
        sequence = await loop.run_in_executor(self._preparer, prepare)
        results: asyncio.Queue[Any] = asyncio.Queue()

        def send(result: Any) -> None:
            try:
                loop.call_soon_threadsafe(results.put_nowait, result)
            except RuntimeError:  # the caller's event loop has closed, so nobody is waiting
                sequence.done = True

        sequence.send = send
        self.scheduler.submit(sequence)
        return sequence, results

    async def _result(self, prepare: Callable[[], VlmSequence]) -> Any:
        sequence, results = await self._submit(prepare)
        try:
            return await _take(results)
        finally:
            sequence.done = True


async def _take(results: asyncio.Queue[Any]) -> Any:
    result = await results.get()
    if isinstance(result, Exception):
        raise result
    return result
