"""Checks that a server did what it was asked. Any fault makes the run invalid."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from models.parallel.layout import ParallelLayout
from reelserve.bench.exchange import Exchange
from reelserve.bench.fixtures import PINS
from reelserve.bench.pixels import Decoded, Undecodable, decode
from reelserve.bench.workload import Request, Workload
from reelserve.media_fields import MEDIA_FIELDS

Record = dict[str, Any]

# What must stay the same throughout a run.
IDENTITY = (*PINS, "device", "attention", "compile", "offload", *ParallelLayout().as_settings())
_RENAMED = {"steps": "steps_run", "num_frames": "frames", "output_width": "width", "output_height": "height"}
# `effective` need not repeat these, but must not contradict them.
_OPTIONAL = ("prompt", "task", "noise_seed", "acceleration", "output_format", "output_compression")
_UNREPORTED = (*MEDIA_FIELDS, "user", "store", "metadata")


class Checker:
    """Remembers the run so far, since some faults show only across requests."""

    def __init__(self, workload: Workload, earlier: Sequence[Record] = ()) -> None:
        self._workload = workload
        self._pixels = {record["decoded"]["pixels_sha256"]: record for record in earlier}
        self.server = next((identity(r["effective"]) for r in earlier if r["effective"]), None)

    def record(self, exchange: Exchange) -> Record:
        request, answer = exchange.request, exchange.answer
        record: Record = {
            "fixture": request.fixture.id,
            "label": request.label,
            "round": request.round,
            "copy": request.copy,
            "seed": request.seed,
            "request_sha256": request.content,
            "seconds": exchange.seconds,
            "sha256": hashlib.sha256(exchange.output).hexdigest(),
            "bytes": len(exchange.output),
            "decoded": None,
            "effective": _typed(answer, "effective", dict),
            "cache": _typed(answer, "cache", list),
            "stage_ms": _numbers(_typed(answer, "stage_ms", dict) or {}),
            "warnings": [str(warning) for warning in _typed(answer, "warnings", list) or []],
        }
        if exchange.error:
            return record | {"faults": [f"the request failed: {exchange.error}"]}
        faults = [*_file_faults(record, answer, request), *self._cache_faults(record, answer, request)]
        faults += self._effective_faults(record, answer, request)
        try:
            decoded = decode(exchange.output, request.fixture.is_clip)
        except Undecodable as error:
            return record | {"faults": [*faults, f"the output cannot be decoded: {error}"]}
        record["decoded"] = asdict(decoded)
        faults += _output_faults(decoded, request, record["effective"] or {})
        twin = self._pixels.setdefault(decoded.pixels_sha256, record)
        if twin["request_sha256"] != request.content:
            faults.append(f"its pixels are identical to those of a different request ({twin['label']})")
        return record | {"faults": faults}

    def _cache_faults(self, record: Record, answer: Mapping[str, Any], request: Request) -> Iterator[str]:
        allowed = [*self._workload.allowed_cache, *(["denoise_steps"] if request.fixture.lossy else [])]
        if record["cache"] is None and (
            request.fixture.is_clip or "cache" in answer or "effective" in answer
        ):
            yield "the answer has no `cache` list"
        for name in record["cache"] or []:
            if name not in allowed:
                yield f"cache names {_short(name)}, which is not allowed"

    def _effective_faults(self, record: Record, answer: Mapping[str, Any], request: Request) -> Iterator[str]:
        effective, pins = record["effective"], self._workload.pins
        if not effective:  # other image servers never send it; the run is then marked unverified
            if request.fixture.is_clip or pins or "effective" in answer or self.server:
                yield "the answer has no `effective`, so what ran is unknown"
            return
        for name, wanted in (_expected(request) | pins).items():
            if name not in effective:
                if wanted is not None and (
                    name not in _OPTIONAL or (name == "acceleration" and wanted != "exact")
                ):
                    yield f"effective lacks {name}"
            elif not _same(effective[name], wanted) and not _excused(name, effective[name], request):
                yield f"effective.{name} is {_short(effective[name])}, but {_short(wanted)} was asked"
        self.server = self.server or identity(effective)
        for name, value in identity(effective).items():
            if value != self.server[name]:
                yield f"the server's {name} changed from {_short(self.server[name])} to {_short(value)}"


def identity(effective: Mapping[str, Any]) -> dict[str, Any]:
    return {name: effective.get(name) for name in IDENTITY}


def _expected(request: Request) -> dict[str, Any]:
    """What `effective` should say. The settings come last, so an output size replaces the model's."""
    asked = {
        "acceleration": "exact",
        "seed": request.seed,
        "noise_seed": request.seed,
    } | request.fixture.fields
    return {_RENAMED.get(name, name): value for name, value in asked.items() if name not in _UNREPORTED}


def _excused(name: str, value: Any, request: Request) -> bool:
    settings = request.fixture.settings
    if name in ("seed", "noise_seed") and isinstance(best_of := settings.get("best_of"), int):
        return isinstance(value, int) and 0 <= value - request.seed < best_of
    return name == "prompt" and bool(settings.get("enhance_prompt"))


def _file_faults(record: Record, answer: Mapping[str, Any], request: Request) -> Iterator[str]:
    if request.fixture.is_clip:
        for name, real in (("video_sha256", record["sha256"]), ("video_bytes", record["bytes"])):
            if answer.get(name) != real:
                yield f"{name} is {_short(answer.get(name))}, but the file's is {real}"
    elif answer.get("sha256", record["sha256"]) != record["sha256"]:
        yield f"sha256 is {_short(answer['sha256'])}, but the file's is {record['sha256']}"


def _output_faults(decoded: Decoded, request: Request, effective: Mapping[str, Any]) -> Iterator[str]:
    """Where the fixture leaves a value to the model, the file must match what the server reported."""
    wanted = {**effective, **_expected(request)}
    for name in (
        ("width", "height", "frames", "fps", "audio") if request.fixture.is_clip else ("width", "height")
    ):
        real = getattr(decoded, name)
        if wanted.get(name) is not None and not _same(real, wanted[name], 2e-3 if name == "fps" else 0):
            yield f"the decoded output's {name} is {real}, not {_short(wanted[name])}"
    if not request.fixture.is_clip and wanted.get("output_format", decoded.format) != decoded.format:
        yield f"the output is {decoded.format}, not {_short(wanted['output_format'])}"


def _same(a: Any, b: Any, tolerance: float = 1e-6) -> bool:
    if isinstance(a, bool) != isinstance(b, bool):
        return False
    if isinstance(a, float) or isinstance(b, float):
        return _is_number(a) and _is_number(b) and math.isclose(a, b, rel_tol=tolerance)
    return a == b


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e18


def _numbers(stage_ms: Mapping[str, Any]) -> dict[str, float]:
    return {name: ms for name, ms in stage_ms.items() if _is_number(ms) and ms >= 0}


def _typed(answer: Mapping[str, Any], name: str, kind: type) -> Any:
    return answer[name] if isinstance(answer.get(name), kind) else None


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
