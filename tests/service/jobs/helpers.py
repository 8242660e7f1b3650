"""The test's side of the family in stunts.py."""

import contextlib
from pathlib import Path

from reelserve.launch import serve_config
from tests.http.calls import completed, job_when, submit  # noqa: F401

ROOT = Path(__file__).parents[3]
MAX_QUEUE = 4
STUNTS_ENV = {"PYTHONPATH": str(ROOT)}
METRICS_EVERY_S = 2


def stunt_config(folder, deployments=None, model=None, **args):
    """The model "stunts", which writes its notes to `folder`."""
    family = {"family": "tests.service.jobs.stunts:open_family", "options": {"folder": str(folder)}}
    models = [{"source": "demo", "name": "stunts", **family, **(model or {})}]
    return serve_config(
        {"models": models, "vlm": None, "data_dir": str(folder / "data"), **args}, deployments
    )


@contextlib.contextmanager
def holding(service, point):
    """Stages wait at `point` until the block ends: "load", "text", "decode", or "step-N" after N steps."""
    hold = service.notes / f"hold-{point}"
    hold.touch()
    try:
        yield
    finally:
        hold.unlink()


def notes(service, name):
    """A process id for each time that a stage was held at the point `name`, or took a noted "step"."""
    path = service.notes / name
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def clear_notes(service):
    for pattern in ("hold-*", "load", "text", "step*", "decode"):
        for path in service.notes.glob(pattern):
            path.unlink()
