"""The entry point to a loaded VLM: async `stream`, `choices`, `complete`, `score` and `judge`.

The model runs on a thread of its own. Cancelling a call stops its work.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from llguidance import LLTokenizer

from models.errors import Refused
from models.vlm import instructions
from models.vlm.chat import ChatMessage, ChatOutput, ChatRequest, ScoreOutput, Tool
from models.vlm.chat_sequence import ChatSequence, PreparedChat
from models.vlm.constraints import TokenConstraint, grammar_tokenizer
from models.vlm.cpu_decoder import open_decoder
from models.vlm.input_processor import InputProcessor, ModelInputs
from models.vlm.prefix_cache import PrefixCache
from models.vlm.scheduler import BatchScheduler
from models.vlm.sequences import ScoreSequence, VlmSequence, YesNoSequence
from models.vlm.token_sampler import with_defaults
from models.vlm.tool_parsing import ToolFormat
from models.vlm.vocabulary import Vocabulary

_NO_TOOLS = (
    "this model does not call tools by itself, because {}, so it saw none and answered in text; "
    "tool_choice: required or a named tool works on any model"
)


class VlmEngine:
    def __init__(
        self,
        model: Any,
        processor: Any,
        max_context: int = 32768,
        max_batch: int = 16,
        max_batch_tokens: int = 65536,
        threads: int | None = None,
        prefix_cache_bytes: int = 0,
        compiled: bool | None = False,
    ) -> None:
        decoder = open_decoder(model, compiled)
        self._model, self._processor = model, processor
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
        self.prefix_cache = PrefixCache(prefix_cache_bytes)
        self.scheduler = BatchScheduler(model, max_batch, max_batch_tokens, self.prefix_cache, decoder)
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
        """Yields the choices in chunks. Those of one choice that a slow reader has not taken are joined."""
        async with self._submitted(lambda: self._chat_sequences(chat, streamed=True)) as results:
            unfinished = chat.n
            while unfinished:
                joined: dict[int, ChatOutput] = {}
                while not (joined and results.empty()):
                    chunk = await _take(results)
                    joined.setdefault(chunk.index, ChatOutput(index=chunk.index)).extend(chunk)
                for chunk in joined.values():
                    unfinished -= chunk.finish_info is not None
                    yield chunk

    async def choices(self, chat: ChatRequest) -> list[ChatOutput]:
        async with self._submitted(lambda: self._chat_sequences(chat, streamed=False)) as results:
            return sorted([await _take(results) for _ in range(chat.n)], key=lambda choice: choice.index)

    async def complete(self, chat: ChatRequest) -> ChatOutput:
        """For a request with one choice."""
        (choice,) = await self.choices(chat)
        return choice

    async def score(self, messages: list[ChatMessage], target: str, tenant: str | None = None) -> ScoreOutput:
        """The log-probability of each token of `target`, exactly as written, as the start of the reply."""

        def prepare() -> list[VlmSequence]:
            if not (tokens := self._vocabulary.encode(target)):
                raise Refused("target is empty; send the reply to score", "target")
            prompt = self._prompt(messages, False, len(tokens), "target")
            return [ScoreSequence(prompt, tokens, self._vocabulary, tenant)]

        async with self._submitted(prepare) as results:
            return await _take(results)

    async def judge(self, messages: list[ChatMessage]) -> float:
        """The probability that the model answers the question with yes rather than no."""

        def prepare() -> list[VlmSequence]:
            return [YesNoSequence(self._prompt(messages, False), self._vocabulary)]

        async with self._submitted(prepare) as results:
            return await _take(results)

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._vocabulary, self._vocabulary_size, self._eos_ids)

    @cached_property
    def _tool_format(self) -> ToolFormat | None:
        return ToolFormat.of(self._model, self._processor, self._vocabulary)

    def _chat_sequences(self, chat: ChatRequest, streamed: bool) -> list[ChatSequence]:
        if any(not 0 <= token < self._vocabulary_size for token in chat.sampling.logit_bias):
            raise Refused(f"logit_bias takes token ids from 0 to {self._vocabulary_size - 1}", "logit_bias")
        tool_format, warnings = self._optional_tools(chat)
        shown = instructions.with_call_requested if chat.tool_required else instructions.with_schema_shown
        tools = chat.tools if tool_format else ()
        prompt = self._prompt(shown(chat), chat.thinking, chat.max_tokens or 1, "max_tokens", tools)
        chat = replace(
            chat,
            sampling=with_defaults(chat.sampling, self._model.generation_config),
            max_tokens=chat.max_tokens or self._context - len(prompt.ids),
        )
        constraint = None
        if chat.tool_required or chat.schema is not None:
            openers = tool_format.openers if tool_format else []
            constraint = TokenConstraint(chat, self._grammar_tokenizer, prompt.thinking, openers)
        eos_ids = set() if chat.ignore_eos else self._eos_ids
        prepared = PreparedChat(chat, prompt, eos_ids, constraint, tool_format, warnings, streamed)
        return [ChatSequence(prepared, index, self._vocabulary, self._model) for index in range(chat.n)]

    def _optional_tools(self, chat: ChatRequest) -> tuple[ToolFormat | None, list[str]]:
        """For `tool_choice: auto`: how the model writes calls, or else a warning."""
        if not chat.tools or chat.tool_required:
            return None, []
        if not self._input_processor.knows_tools:
            return None, [_NO_TOOLS.format("its chat template has none")]
        if self._tool_format is None:
            return None, [_NO_TOOLS.format("its tokenizer has no response template to read calls with")]
        if chat.schema is not None and not self._tool_format.openers:
            message = (
                "this model cannot choose between a tool and a JSON answer; send tools or response_format"
            )
            raise Refused(message, "response_format")
        return self._tool_format, []

    def _prompt(
        self,
        messages: list[ChatMessage],
        thinking: bool | None,
        reply_tokens: int = 1,
        param: str = "",
        tools: Sequence[Tool] = (),
    ) -> ModelInputs:
        prompt = self._input_processor.build(messages, thinking, tools)
        counts = f"the prompt has {len(prompt.ids)} tokens and the model's context holds {self._context}"
        room = self._context - len(prompt.ids)
        if room < 1:
            raise Refused(f"{counts}; send less text, or fewer pictures or frames", "messages")
        if room < reply_tokens:
            raise Refused(f"{counts}, which leaves {room} for {param}, not {reply_tokens}", param)
        return prompt

    @asynccontextmanager
    async def _submitted(
        self, prepare: Callable[[], Sequence[VlmSequence]]
    ) -> AsyncIterator[asyncio.Queue[Any]]:
        """Gives the queue of the sequences' results. Leaving the block cancels them."""
        loop = asyncio.get_running_loop()
        sequences = await loop.run_in_executor(self._preparer, prepare)
        results: asyncio.Queue[Any] = asyncio.Queue()

        def cancel() -> None:
            for sequence in sequences:
                sequence.done = True

        def send(result: Any) -> None:
            try:
                loop.call_soon_threadsafe(results.put_nowait, result)
            except RuntimeError:  # the caller's event loop has closed, so nobody is waiting
                cancel()

        for sequence in sequences:
            sequence.send = send
            self.scheduler.submit(sequence)
        try:
            yield results
        finally:
            cancel()


async def _take(results: asyncio.Queue[Any]) -> Any:
    result = await results.get()
    if isinstance(result, Exception):
        raise result
    return result
