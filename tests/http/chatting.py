"""Builds chat requests."""

import base64
from pathlib import Path

from deployments.planning.served_vlms import CPU_MODEL
from tests.deployments.media.samples import FILES, read

REAL = Path(CPU_MODEL).name


def media(name, kind=None, **options):
    kind = f"{kind or FILES[name]['send_as']}_url"
    url = "data:application/octet-stream;base64," + base64.b64encode(read(name)).decode()
    return {"type": kind, kind: {"url": url, **options}}


def turn(*parts, role="user"):
    return {
        "role": role,
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


def body(*parts, model=REAL):
    return {"model": model, "messages": [turn(*parts)]}


def ask(service, *parts, model=REAL, **fields):
    return service.openai.chat.completions.create(**body(*parts, model=model) | {"max_tokens": 8} | fields)


def logprobs(completion):
    return [entry.logprob for entry in completion.choices[0].logprobs.content]
