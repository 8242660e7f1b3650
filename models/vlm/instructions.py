"""Tells the model in words what its chat template has no place for: a schema's descriptions, and tools."""

import json
from dataclasses import replace
from typing import Any

from models.vlm.chat import ChatMessage, ChatRequest
from models.vlm.json_schema import has_descriptions


def with_schema_shown(chat: ChatRequest) -> list[ChatMessage]:
    """A grammar enforces a schema's structure, but a description works only if the model reads it."""
    if chat.schema is None or chat.tool_required or not has_descriptions(chat.schema):
        return chat.messages
    return _instructed(chat.messages, f"Answer in JSON that follows this schema: {_json(chat.schema)}")


def with_call_requested(chat: ChatRequest) -> list[ChatMessage]:
    listed = "\n".join(_json(tool.definition["function"]) for tool in chat.tools)
    form = '{"name": NAME, "arguments": ARGUMENTS}'
    return _instructed(chat.messages, f"Functions:\n{listed}\nCall one of them now, in JSON: {form}")


def tool_turns_as_text(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrites calls as the assistant's text, and their results as the user's."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    written: list[ChatMessage] = []
    after_result = False
    for message in messages:
        if message.role == "tool":
            parts = [f"The function {names[message.tool_call_id]} returned: ", *message.parts]
            # Some templates insist that the roles alternate, so consecutive results share a turn.
            written.append(
                ChatMessage("user", [*written.pop().parts, "\n", *parts] if after_result else parts)
            )
        elif message.tool_calls:
            calls = "\n".join(
                f'{{"name": "{c.name}", "arguments": {c.arguments}}}' for c in message.tool_calls
            )
            parts = [*message.parts, "\n", calls] if any(message.parts) else [calls]
            written.append(ChatMessage(message.role, parts))
        else:
            written.append(message)
        after_result = message.role == "tool"
    return written


def _instructed(messages: list[ChatMessage], instruction: str) -> list[ChatMessage]:
    """It goes before the last question, because a small model heeds most what it read last."""
    *earlier, last = messages
    if last.role != "user":
        return [*messages, ChatMessage("user", [instruction])]
    return [*earlier, replace(last, parts=[f"{instruction}\n\n", *last.parts])]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
