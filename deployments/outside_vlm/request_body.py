"""Writes a chat request as OpenAI's JSON, with the media as we decoded it and never the user's URLs."""

import base64
import hashlib
import io
import secrets
from typing import Any

from deployments.outside_vlm.server import RemoteModel
from models.errors import Refused
from models.vlm.chat import ChatMessage, ChatRequest, ContentPart, ImagePart, video_as_frames

# OpenAI's API lacks these settings, and a server that does not know one ignores it without a word.
_EXTRAS = ("top_k", "min_p", "repetition_penalty", "ignore_eos", "enable_thinking")
_ENGINES_WITH_EXTRAS = ("vllm", "sglang", "llamacpp")


def request_body(chat: ChatRequest, model: RemoteModel) -> dict[str, Any]:
    """For one streamed choice, without its seed. Encoding the pictures takes a while."""
    sampling = chat.sampling
    body: dict[str, Any] = {
        "model": model.id,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": chat.max_tokens,
        "stop": list(chat.stop) or None,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "logit_bias": sampling.logit_bias or None,
        **_extras(chat, model.engine),
        "messages": [_message(message) for message in chat.messages],
    }
    if chat.top_logprobs is not None:  # llama.cpp sends no log-probabilities at all for 0
        body |= {"logprobs": True, "top_logprobs": max(1, chat.top_logprobs)}
    if chat.schema is not None and not chat.tool_required:
        named = {"name": "answer", "schema": chat.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if chat.tools:
        body |= _tools(chat, model.engine)
    if model.engine in ("vllm", "sglang"):
        salt = secrets.token_bytes() if chat.tenant is None else chat.tenant.encode()
        body["cache_salt"] = hashlib.sha256(salt).hexdigest()
    elif model.engine == "llamacpp":  # it has one prompt cache for everyone, which outlives our replicas
        body["cache_prompt"] = chat.sole_tenant
    return {name: value for name, value in body.items() if value is not None}


def _extras(chat: ChatRequest, engine: str) -> dict[str, Any]:
    sampling = chat.sampling
    values = (
        sampling.top_k,
        sampling.min_p,
        sampling.repetition_penalty,
        chat.ignore_eos or None,
        chat.thinking,
    )
    extras: dict[str, Any] = {k: v for k, v in zip(_EXTRAS, values, strict=True) if v is not None}
    if engine not in _ENGINES_WITH_EXTRAS:
        if extras and not chat.settings_optional:
            name = next(iter(extras))
            raise Refused(
                f"{name} is not in OpenAI's API, and the outside engine may ignore it; omit it", name
            )
        return {}
    if "enable_thinking" in extras:
        extras["chat_template_kwargs"] = {"enable_thinking": extras.pop("enable_thinking")}
    if engine == "llamacpp":
        extras["repeat_penalty"] = extras.pop("repetition_penalty", None)
    elif extras.get("top_k") == 0:
        extras["top_k"] = -1
    return extras


def _tools(chat: ChatRequest, engine: str) -> dict[str, Any]:
    tools = [tool.definition for tool in chat.tools]
    for definition, tool in zip(tools, chat.tools, strict=True):
        definition["function"] |= {"strict": True} if tool.strict else {}
    choice: Any = "required" if chat.tool_required else "auto"
    if chat.tool_required and len(tools) == 1 and engine != "llamacpp":  # it ignores a named tool
        choice = {"type": "function", "function": {"name": chat.tools[0].name}}
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": chat.parallel_tool_calls}


def _message(message: ChatMessage) -> dict[str, Any]:
    parts = [part for shown in message.parts for part in video_as_frames(shown)]
    texts = [part for part in parts if isinstance(part, str)]
    content = "".join(texts) if len(texts) == len(parts) else list(map(_part, parts))
    extras = {
        "tool_calls": [call.as_openai for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": content} | {
        name: value for name, value in extras.items() if value
    }


def _part(part: ContentPart) -> dict[str, Any]:
    if not isinstance(part, ImagePart):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    part.image.save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
