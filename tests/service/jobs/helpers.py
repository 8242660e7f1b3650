"""The test's side of the family in stunts.py."""

import contextlib
from pathlib import Path

from models.sampling.state_file import read_state
from reelserve.launch import serve_config
from tests.http.calls import completed, job_when, submit  # noqa: F401

ROOT = Path(__file__).parents[3]
MAX_QUEUE = 4
EVERY_STEP_S = 1e-6  # as `checkpoint_every_s`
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
    """Stages wait at `point` until the block ends: "load", "text", "step-N", "decode" or "chunk-N"."""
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


def state_files(service, job):
    folder = Path(service.args["data_dir"], "videos", job["id"])
    return sorted(path for path in folder.glob("state-*") if path.name.count("-") == 1)


def stored_steps(service, job):
    """For each of the job's clips that has a checkpoint, the steps that it holds."""
    return [read_state(path.read_bytes()).step for path in state_files(service, job)]


def clear_notes(service):
    for pattern in ("hold-*", "load", "text", "step*", "decode", "chunk-*"):
        for path in service.notes.glob(pattern):
            path.unlink()
