"""The last check on a finished answer, whichever engine wrote it: it keeps what the request was promised."""

from models.vlm.chat import ChatOutput, ChatRequest
from models.vlm.json_schema import violation


def broken_promise(chat: ChatRequest, answer: ChatOutput) -> str | None:
    """An answer that the token limit cut short promises nothing."""
    assert answer.finish_info is not None
    if answer.finish_info.reason == "length":
        return None
    if chat.tool_required and not answer.tool_calls:
        return "it has no tool call, though one is required"
    tools = {tool.name: tool for tool in chat.tools}
    for call in answer.tool_calls:
        if (tool := tools.get(call.name)) is None:
            return f"it calls {call.name[:64]!r}, which was not offered"
        schema = tool.arguments_schema if chat.tool_required or tool.strict else {"type": "object"}
        if problem := violation(schema, call.arguments):
            return f"the arguments of {call.name} do not follow its schema: {problem}"
    if (
        chat.schema is not None
        and not answer.tool_calls
        and (problem := violation(chat.schema, answer.content))
    ):
        return f"it does not follow response_format: {problem}"
    return None
