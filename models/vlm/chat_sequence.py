"""Generates one choice of a chat completion: turns sampled tokens into text, reasoning and tool calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from models.errors import GenerationError
from models.vlm.answer_check import broken_promise
from models.vlm.batch import RunningBatch
from models.vlm.chat import ChatOutput, ChatRequest, FinishInfo, TokenLogprob
from models.vlm.constraints import TokenConstraint
from models.vlm.detokenizer import IncrementalDetokenizer
from models.vlm.input_processor import ModelInputs
from models.vlm.prefill import Prefiller
from models.vlm.sequences import NOT_FINITE, VlmSequence
from models.vlm.token_sampler import Sampled, TokenSampler, sample
from models.vlm.tool_parsing import OptionalCallParser, RequiredCallParser, ToolFormat
from models.vlm.vocabulary import Vocabulary


@dataclass(frozen=True)
class PreparedChat:
    """What the choices of one request share."""

    chat: ChatRequest  # with its defaults filled in
    prompt: ModelInputs
    eos_ids: set[int]
    constraint: TokenConstraint | None
    tool_format: ToolFormat | None  # set if the model may choose to call a tool
    warnings: list[str]
    streamed: bool  # whether to send a chunk for each token, or only the whole answer


class ChatSequence(VlmSequence):
    def __init__(self, prepared: PreparedChat, index: int, vocabulary: Vocabulary, model: Any) -> None:
        chat, prompt, tool_format = prepared.chat, prepared.prompt, prepared.tool_format
        super().__init__(prompt, [], chat.tenant)
        self._prepared, self._chat, self._vocabulary = prepared, chat, vocabulary
        self._dtype = str(model.dtype).removeprefix("torch.")
        self._sampling = chat.sampling.for_choice(index)
        self._constraint = prepared.constraint.fork() if prepared.constraint else None
        self.sampler = TokenSampler(
            self._sampling, prompt.ids, self.tokens, model.device, chat.top_logprobs, self._constraint
        )
        kept = tool_format.tokens if tool_format else ()
        self._detokenizer = IncrementalDetokenizer(vocabulary, chat.stop, prompt.thinking, kept)
        self._optional_calls = OptionalCallParser(chat, tool_format) if tool_format else None
        self._required_call = RequiredCallParser(chat) if chat.tool_required else None
        self._pending_logprobs: list[TokenLogprob] = []
        self._answer = ChatOutput(index=index)

    @property
    def answered(self) -> bool:
        return self._answer.finish_info is not None

    def start(self, batch: RunningBatch, prefiller: Prefiller) -> Iterator[None]:
        logits = yield from self._prefill(batch, prefiller)
        if not self.tokens:
            self.advance(sample([self.sampler], logits[None])[0])
        for chunk in self._chunks(self.tokens[:-1]):  # the next decode step feeds the last token
            batch.decode([chunk])
            yield

    def advance(self, sampled: Sampled) -> None:
        """Takes the next token. It does no tensor work, so it cannot run out of memory half way."""
        if not sampled.finite:
            raise GenerationError(NOT_FINITE)
        if self._constraint:
            self._constraint.accept(sampled.token)
        self.tokens.append(sampled.token)
        if sampled.token in self._prepared.eos_ids:
            return self._end(ChatOutput(), cut_short=False)
        output = self._detokenizer.write(sampled.token)
        if self._constraint and self._constraint.waiting and self._detokenizer.state != "thinking":
            self._constraint.waiting, output.content = False, ""
            self._detokenizer.restart_content()
        if parser := self._parser:
            output.content = parser.feed(output.content)
        if self._chat.top_logprobs is not None:
            output.tokens = self._content_logprobs(sampled)
        stopped = self._detokenizer.state == "stopped" or bool(parser and parser.finished)
        if stopped or len(self.tokens) == self._chat.max_tokens:
            return self._end(output, cut_short=not stopped)
        self._answer.extend(output)
        if self._prepared.streamed:
            output.index = self._answer.index
            self.send(output)

    @property
    def _parser(self) -> OptionalCallParser | RequiredCallParser | None:
        if self._constraint and not self._constraint.lifted:
            return self._required_call  # in a JSON answer, what looks like a call is part of a string
        return self._optional_calls

    def _content_logprobs(self, sampled: Sampled) -> list[TokenLogprob]:
        """They cover content only, so they wait until it is known whether the reply starts as reasoning."""
        bytes_of, state = self._vocabulary.bytes_of, self._detokenizer.state
        top = tuple(TokenLogprob(bytes_of(token), logprob) for token, logprob in sampled.top)
        self._pending_logprobs.append(TokenLogprob(bytes_of(sampled.token), sampled.logprob, top))
        if state == "start":
            return []
        ready, self._pending_logprobs = self._pending_logprobs, []
        return [] if state in ("thinking", "gap") or (self._parser and self._parser.in_call) else ready

    def _end(self, output: ChatOutput, cut_short: bool) -> None:
        rest = self._detokenizer.close()
        cut_short = cut_short and self._detokenizer.state != "stopped"
        if parser := self._parser:
            rest.content = parser.feed(rest.content)
            rest.extend(parser.close(cut_short))
        output.extend(rest)
        output.tokens += self._pending_logprobs
        output.warnings += self._prepared.warnings
        reason: Literal["stop", "length", "tool_calls"]
        reason = "length" if cut_short else "tool_calls" if output.tool_calls else "stop"
        counts = len(self.prompt.ids), len(self.tokens)
        output.finish_info = FinishInfo(
            reason, *counts, self._sampling, self._dtype, self.model_s, self.cached_tokens or 0
        )
        output.index = self._answer.index
        self._answer.extend(output)
        if problem := broken_promise(self._chat, self._answer):
            raise GenerationError(f"its answer was not valid: {problem}")
        self.finish(output if self._prepared.streamed else self._answer)
