"""Separates tool calls from the text of an answer, as it is generated."""

import json
from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from models.vlm.chat import ChatOutput, ChatRequest, Tool, ToolCall
from models.vlm.constraints import call_start
from models.vlm.json_schema import violation
from models.vlm.vocabulary import Vocabulary


class ToolFormat:
    """How a model writes calls: the `tool_calls` field of its transformers response template."""

    def __init__(self, template: dict[str, Any], vocabulary: Vocabulary) -> None:
        field = template["fields"]["tool_calls"]
        # The detokenizer has already taken out the reasoning and the end token.
        self.template = template | {"fields": {"tool_calls": field, "content": {"content": "text"}}}
        self.tokens = vocabulary.added_tokens_in(_literals(field))
        self.openers = vocabulary.added_tokens_in(_literals([field.get("open"), field.get("open_pattern")]))

    @classmethod
    def of(cls, model: Any, processor: Any, vocabulary: Vocabulary) -> "ToolFormat | None":
        # This has templates for Qwen and Gemma, whose tokenizers lack one. It takes half a second to import.
        from transformers.cli.serving.utils import get_response_template

        template = get_response_template(processor, model.config)
        return cls(template, vocabulary) if template and "tool_calls" in template["fields"] else None


class OptionalCallParser:
    """For `tool_choice: auto`. Text streams until the first call opens, and the rest comes at the end."""

    def __init__(self, chat: ChatRequest, tool_format: ToolFormat) -> None:
        self._chat = chat
        definitions = [tool.definition for tool in chat.tools]
        self._parser = ResponseParser(tool_format.template, prefix="", tools=definitions)
        self.in_call = False  # a call has opened
        self._unsent = self._text_after = ""
        self._calls: list[ToolCall] = []
        self._problem: str | None = None

    @property
    def finished(self) -> bool:
        return bool(self._calls) and not self._chat.parallel_tool_calls

    def feed(self, text: str) -> str:
        """Returns the text that is known to be content."""
        self._unsent += text
        return self._read(lambda: self._parser.feed(text))

    def close(self, cut_short: bool) -> ChatOutput:
        content = self._read(lambda: self._parser.finalize()[1])
        if not self.in_call and not self._problem:
            return ChatOutput(content)
        if problem := "it was cut short" if cut_short else self._problem:
            warning = f"the model's tool call is returned as text, because {problem}"
            return ChatOutput(content + self._unsent, warnings=[warning])
        calls = self._calls if self._chat.parallel_tool_calls else self._calls[:1]
        return ChatOutput(content + self._text_after.rstrip(), tool_calls=calls)

    def _read(self, parse: Any) -> str:
        content = ""
        try:
            for event in [] if self._problem else parse():
                if event["field"] == "tool_calls":
                    self.in_call = True
                    if event["type"] == "region_close":
                        values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                        self._calls += [_checked(value["function"], self._chat.tools) for value in values]
                elif event["type"] == "region_chunk" and self.in_call:
                    self._text_after += event["text"]
                elif event["type"] == "region_chunk":
                    content += event["text"]
        except _BadCall as error:
            self._problem = str(error)
        except (ValueError, KeyError, TypeError):
            self._problem = "it is malformed"
        self._unsent = self._unsent[len(content) :]
        return content


class RequiredCallParser:
    """For a call that the grammar enforces. The whole answer is the call."""

    in_call, finished = True, False

    def __init__(self, chat: ChatRequest) -> None:
        self._tools, self._text = chat.tools, ""

    def feed(self, text: str) -> str:
        self._text += text
        return ""

    def close(self, cut_short: bool) -> ChatOutput:
        for tool in self._tools:
            if self._text.startswith(start := call_start(tool.name)):
                arguments = self._text[len(start) : None if cut_short else -1]
                return ChatOutput(tool_calls=[ToolCall.new(tool.name, arguments)])
        return ChatOutput()


class _BadCall(Exception):
    pass


def _checked(function: dict[str, Any], tools: Sequence[Tool]) -> ToolCall:
    tool = next((tool for tool in tools if tool.name == function["name"]), None)
    if tool is None:
        raise _BadCall("it names no tool that was offered")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if problem := violation(tool.arguments_schema if tool.strict else {"type": "object"}, text):
        raise _BadCall(f"its arguments are not valid: {problem}")
    return ToolCall.new(tool.name, text)


def _literals(patterns: Any) -> str:
    """The patterns as one text without escapes, in which to look for tokens."""
    return json.dumps(patterns, ensure_ascii=False).replace("\\", "")
