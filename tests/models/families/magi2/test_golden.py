"""Every file of the reference data. Shapes and configurations come from the files."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file

from models.families.magi2 import constants
from models.families.magi2.arch import TransformerConfig
from models.families.magi2.captions import render_caption, with_image_reference
from models.families.magi2.transformer import Magi2Transformer
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import Axis
from tests.models.families.magi2 import on_ranks
from tests.models.families.magi2.on_ranks import error, run

pytestmark = pytest.mark.magi2_golden

TOLERANCE = 1e-4
SEQUENCE = [(1, 1), (1, 2), (1, 4)]


def on(layouts):
    return pytest.mark.parametrize("layout", layouts, ids=lambda pair: f"cfg{pair[0]}-sequence{pair[1]}")


def assert_matches(results, file, inputs):
    """Whatever in the file is not an input must have been computed, by every rank."""
    wanted = {name: tensor for name, tensor in load_file(file).items() if name not in inputs}
    assert wanted and results
    for got in results:
        for name, want in wanted.items():
            if want.is_floating_point():
                assert error(got[name], want) <= TOLERANCE, name
            else:
                assert torch.equal(got[name], want), name


@on(SEQUENCE)
@pytest.mark.parametrize("task", ["t2v", "i2v"])
def test_forward_pass_and_its_intermediates(ranks, golden, golden_checkpoint, task, layout):
    file = golden / f"forward_{task}.safetensors"
    results = run(ranks, layout, on_ranks.forward, golden_checkpoint, file)
    assert_matches(results, file, ("video", "audio", "text", "timestep", "image", "figure"))


@on([*SEQUENCE, (2, 1), (2, 2)])
@pytest.mark.parametrize("task", ["t2v", "i2v"])
def test_guided_sampling(ranks, golden, golden_checkpoint, task, layout):
    file = golden / f"sample_{task}.safetensors"
    results = run(ranks, layout, on_ranks.sample, golden_checkpoint, file)
    assert_matches(results, file, ("video", "audio", "text", "negative_text", "image", "figure"))


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("t2v", {"tensor": 4}),
        ("i2v", {"tensor": 2, "sequence": 2}),
        ("t2v", {"tensor": 2, "cfg": 2}),
        ("t2v", {"tensor": 2, "ring": 2}),
    ],
    ids=str,
)
def test_guided_sampling_under_tensor_parallelism(ranks, golden, golden_checkpoint, task, layout):
    test_guided_sampling(ranks, golden, golden_checkpoint, task, ParallelLayout(**layout))


@pytest.mark.parametrize("degrees", [(1, 4), (2, 2), (1, 2, 1, 2)], ids=["sequence", "cfg", "tensor"])
def test_guided_sampling_with_sharded_weights(ranks, golden, golden_checkpoint, degrees):
    file, layout = golden / "sample_i2v.safetensors", ParallelLayout(*degrees, shard_weights=True)
    results = ranks.run(layout, on_ranks.sample, golden_checkpoint, file)
    assert_matches(results, file, ("video", "audio", "text", "negative_text", "image", "figure"))


@pytest.mark.parametrize(
    ("task", "layout"),
    [("t2v", {"ring": 3}), ("i2v", {"ring": 2, "sequence": 2}), ("t2v", {"ring": 2, "cfg": 2})],
    ids=str,
)
def test_guided_sampling_on_a_ring(ranks, golden, golden_checkpoint, task, layout):
    test_guided_sampling(ranks, golden, golden_checkpoint, task, ParallelLayout(**layout))


@on(SEQUENCE)
def test_schedule(ranks, golden, layout):
    files = sorted(golden.glob("schedule_*.safetensors"))
    assert files
    for file in files:
        assert_matches(run(ranks, layout, on_ranks.schedule, len(load_file(file)["timesteps"])), file, ())


@on(SEQUENCE)
def test_video_windows_shared_among_decoders(ranks, golden, golden_checkpoint, layout):
    file = golden / "turbo_vae_decode.safetensors"
    parts = run(ranks, layout, on_ranks.video_part, golden_checkpoint, file)
    joined = {
        case: torch.cat([frames for part in parts for frames in part[case]], dim=2) for case in parts[0]
    }
    assert_matches([joined], file, [name for name in load_file(file) if name.endswith(".latent")])


@on(SEQUENCE)
def test_sound(ranks, golden, golden_checkpoint, layout):
    file = golden / "audio_decode.safetensors"
    assert_matches(run(ranks, layout, on_ranks.audio, golden_checkpoint, file), file, ("latent",))


@on(SEQUENCE)
def test_picture(ranks, golden, golden_checkpoint, layout):
    file = golden / "image_encode.safetensors"
    assert_matches(run(ranks, layout, on_ranks.image, golden_checkpoint, file), file, ("rgb", "output_hw"))


def test_prompts(golden):
    rows = json.loads((golden / "prompts.json").read_bytes())
    assert rows
    for row in rows:
        assert render_caption(row["prompt"]) == row["t2v"]
        assert render_caption(with_image_reference(row["prompt"])) == row["i2v_sandai"]


def test_constants(golden):
    released = json.loads((golden / "constants.json").read_bytes())
    assert released["negative_prompt"] == constants.NEGATIVE_PROMPT
    assert released["latent_mean"] == list(constants.LATENT_MEAN)
    assert released["latent_std"] == list(constants.LATENT_STD)


def test_full_size_model_has_the_released_tensors(golden):
    released, arch = json.loads((golden / "released_tensors.json").read_bytes()), TransformerConfig()
    with torch.device("meta"):
        state = Magi2Transformer(arch, Axis(), torch.bfloat16).state_dict()
    # The file lists one layer of each kind.
    listed = {int(match[1]) for name in released if (match := re.match(r"block\.layers\.(\d+)\.", name))}
    example = {layer in arch.moe_layers: layer for layer in listed}
    wanted = {name: entry for name, entry in released.items() if not name.startswith("block.")}
    for layer in range(arch.num_layers):
        prefix = f"block.layers.{example[layer in arch.moe_layers]}."
        own = {n.removeprefix(prefix): entry for n, entry in released.items() if n.startswith(prefix)}
        wanted |= {f"block.layers.{layer}.{name}": entry for name, entry in own.items()}
    assert {n: [str(t.dtype).removeprefix("torch."), list(t.shape)] for n, t in state.items()} == wanted
    assert (len(state), round(sum(math.prod(shape) for _, shape in wanted.values()) / 1e9, 1)) == (
        1371,
        113.9,
    )
