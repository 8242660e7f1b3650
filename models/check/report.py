"""The results of a check, and their text and JSON forms. Imports no torch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from models.memory.stage import GIB

Status = Literal["ok", "skipped", "warning", "failed"]


@dataclass(frozen=True)
class MachineResult:
    """The result of checking one part of the machine."""

    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class OutputError:
    """Our output's error against a reference. `stock` is the stock pipeline's error against the same one."""

    output: str
    against: str
    ours: float
    stock: float | None = None
    limit: float | None = None  # None: reported, but cannot fail

    @property
    def passed(self) -> bool:
        return self.limit is None or self.ours <= self.limit  # NaN fails


@dataclass(frozen=True)
class StageResult:
    stage: str
    seconds: float
    stock_seconds: float | None = None
    peak_bytes: int | None = None
    planned_bytes: int | None = None
    offload: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.stock_seconds / self.seconds if self.stock_seconds and self.seconds else None


@dataclass
class ModelResult:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)  # the effective settings
    stages: list[StageResult] = field(default_factory=list)
    errors: list[OutputError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        if self.failures or not all(error.passed for error in self.errors):
            return "failed"
        return "warning" if self.warnings else "ok"


@dataclass
class CheckReport:
    machine: list[MachineResult] = field(default_factory=list)
    models: list[ModelResult] = field(default_factory=list)

    @property
    def failed(self) -> list[str]:
        parts: list[MachineResult | ModelResult] = [*self.machine, *self.models]
        return [part.name for part in parts if part.status == "failed"]

    def to_json(self) -> dict[str, Any]:
        models = [
            dataclasses.asdict(model)
            | {
                "status": model.status,
                "stages": [vars(stage) | {"speedup": stage.speedup} for stage in model.stages],
                "errors": [vars(error) | {"passed": error.passed} for error in model.errors],
            }
            for model in self.models
        ]
        return {"passed": not self.failed, "machine": [vars(f) for f in self.machine], "models": models}

    def to_text(self) -> str:
        machine = _table(["check", "result", ""], [(f.name, f.status, f.detail) for f in self.machine])
        return "\n\n".join([machine, *map(_model_text, self.models)])


def describe_error(error: BaseException) -> str:
    """Formats an exception on one line. Ours are written for users; others are prefixed with their class."""
    text = " ".join(str(error).split())[:600]
    return text if type(error).__module__.startswith("models.") else f"{type(error).__name__}: {text}"


def _model_text(model: ModelResult) -> str:
    settings = ", ".join(f"{key} {value}" for key, value in model.settings.items() if value is not None)
    blocks = [f"{model.name}: {model.status}\n{settings}".strip()]
    if stages := list(model.stages):
        if len(stages) > 1:
            stock = sum(stage.stock_seconds or 0 for stage in stages)
            stages.append(StageResult("total", sum(stage.seconds for stage in stages), stock or None))
        headings = ["stage", ">ours s", ">stock s", ">speedup", ">peak", ">planned", "offload"]
        blocks.append(_table(headings, [_stage_row(stage) for stage in stages]))
    if model.errors:
        headings = ["error in", "against", ">ours", ">stock", ">limit", "result"]
        blocks.append(_table(headings, [_error_row(error) for error in model.errors]))
    remarks = {"failed": model.failures, "warning": model.warnings, "note": model.notes}
    blocks.append("\n".join(f"{kind}: {line}" for kind, lines in remarks.items() for line in lines))
    return "\n\n".join(filter(None, blocks))


def _stage_row(stage: StageResult) -> list[str]:
    times = _number(stage.seconds, ".3f"), _number(stage.stock_seconds, ".3f"), _number(stage.speedup, ".2f")
    return [stage.stage, *times, _size(stage.peak_bytes), _size(stage.planned_bytes), stage.offload or ""]


def _error_row(error: OutputError) -> list[str]:
    verdict = "" if error.limit is None else "ok" if error.passed else "failed"
    figures = (_number(value, ".2g") for value in (error.ours, error.stock, error.limit))
    return [error.output, error.against, *figures, verdict]


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _size(size: int | None) -> str:
    if size is None:
        return ""
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A heading that starts with ">" marks a right-aligned column."""
    lines = [[heading.lstrip(">") for heading in headings], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(align(*cell) for align, *cell in zip(aligns, line, widths, strict=True)).rstrip()  # type: ignore[arg-type]
        for line in lines
    )
