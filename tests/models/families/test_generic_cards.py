"""The card of every pipeline that the generic family can serve, against the values in generic_cards.json."""

import json
from pathlib import Path

import diffusers
import pytest

from models.errors import SetupError
from models.families.generic import open_family, pipeline_table, signature
from models.loading.checkpoint import Checkpoint

EXPECTED = json.loads(Path(__file__).with_name("generic_cards.json").read_text())
# An odd stride, so that every multiple which a pipeline adds shows in the grid.
CONFIGS = {
    "vae": {"spatial_compression_ratio": 3, "temporal_compression_ratio": 4},
    "transformer": {"sample_size": 30},
}


def describe(folder, pipeline, **settings):
    index = {"_class_name": pipeline, **settings} | {name: ["diffusers", "Model"] for name in CONFIGS}
    (folder / "model_index.json").write_text(json.dumps(index))
    try:
        family = open_family(Checkpoint(str(folder)), {})
    except SetupError:
        return None
    card = family.card
    guidance = {"guided_by": list(card.guided_by), "guided_above": card.guided_above}
    upcasts = {"upcasts_vae": True} if family.upcasts_vae else {}
    tasks = {"tasks": [describe_task(task, card.inputs_of(task)) for task in card.tasks]}
    return {
        **card.defaults,
        "multiple": card.grid.width.step,
        **guidance,
        **family.arguments,
        **upcasts,
        **(tasks if card.tasks != ("t2v",) else {}),
    }


def describe_task(task, inputs):
    return " ".join(map(str, filter(None, (task, *inputs.roles, inputs.strength, inputs.max_references))))


@pytest.fixture
def folder(tmp_path):
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    (tmp_path / "scheduler").mkdir()
    (tmp_path / "scheduler/scheduler_config.json").write_text("{}")
    return tmp_path


def test_every_pipeline_that_can_be_served_has_its_recorded_card(folder):
    """A pipeline that is new in diffusers fails here. Add it to pipeline_table.py, then record its card."""
    names = [name for name in dir(diffusers) if "Pipeline" in name]
    assert {name: card for name in names if (card := describe(folder, name))} == EXPECTED


@pytest.mark.parametrize(
    ("settings", "tasks"),
    [
        ({}, ["i2v", "flf2v"]),
        ({"expand_timesteps": True}, ["i2v"]),
        ({"image_dim": 1280}, ["i2v"]),
        ({"image_dim": 1280, "pos_embed_seq_len": 514}, ["flf2v"]),
    ],
)
def test_a_last_frame_is_offered_only_if_the_checkpoint_can_use_it(folder, settings, tasks):
    assert [
        task.split()[0] for task in describe(folder, "WanImageToVideoPipeline", **settings)["tasks"]
    ] == tasks


def test_the_table_names_only_such_pipelines():
    tables = [table for name, table in vars(pipeline_table).items() if name.isupper()]
    assert tables
    assert {name for table in tables for name in table} <= EXPECTED.keys()


def test_a_child_process_that_cannot_import_diffusers_stops_start_up(tmp_path, monkeypatch):
    (tmp_path / "diffusers.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"(?s)cannot import MochiPipeline.*a broken install"):
        signature._inspect_in_child("MochiPipeline")
