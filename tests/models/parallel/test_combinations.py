"""Holds the table in docs/parallelism.md true: each cell is refused at start-up, or runs on real ranks."""

import re

import pytest
from safetensors.torch import load_file, save_file

from deployments.planning.hardware import Node
from deployments.planning.service_plan import plan_service
from deployments.settings.service import read_settings
from models.errors import SetupError
from models.loading.options import Lora
from models.parallel.layout import ParallelLayout
from tests.gpu.cases import CASES
from tests.manual import ROOT
from tests.models.parity import TOLERANCE, relative_error, shared
from tests.models.pausing import essence, inputs_for, interrupted, undisturbed
from tests.models.ranks import denoiser_on
from tests.tiny import weight_files
from tests.tiny.lora import factors

RING, TENSOR, SHARD = KEYS = "ring_parallel", "tensor_parallel", "shard_weights"
CFG, ULYSSES = "cfg_parallel", "sequence_parallel"
LORAS, MERGED, FILE = "A request's LoRAs", "Merged LoRAs", "A quantised file"
PAUSING, RESUMING = "Pre-emption", "Resuming in another layout"
FLUX = CASES["flux"]  # the one family that has every key

# For each key, the tests under tests/models that run it, each with its rows.
RUNS = {
    RING: {
        "parallel/test_ring.py::test_latents_match_stock": [CFG, ULYSSES],
        "parallel/test_ring.py::test_a_lora_on_quantised_weights_gives_one_ranks_result": [LORAS, "quant"],
        "parallel/test_combinations.py::test_a_ring_gives_one_ranks_result": [MERGED, FILE],
        "parallel/test_combinations.py::test_a_ring_pauses_anywhere": [PAUSING],
        "optimize/test_compiling.py::test_sequence_parallel_ranks_compile_nothing_for_another_size": [
            "compile"
        ],
        "optimize/test_optimizations.py::test_offload_changes_nothing_on_several_ranks": ["offload"],
        "sampling/test_step_cache.py::test_all_ranks_skip_alike_and_no_state_outlives_a_request": [
            "acceleration"
        ],
        "engines/test_saved_runs.py::test_rank_0s_state_does_for_every_rank_and_for_other_layouts": [
            RESUMING
        ],
    },
    TENSOR: {
        "parallel/test_tensor.py::test_alone_and_in_pairs_it_matches_stock": [CFG, ULYSSES, RING],
        "parallel/test_tensor.py::test_every_kind_of_lora_matches_one_rank": [LORAS, MERGED],
        "parallel/test_tensor.py::test_quantised_shares_are_as_close_to_float32_as_whole_layers": ["quant"],
        "parallel/test_tensor.py::test_compiled_blocks_share_their_graphs_with_no_break_at_a_sum": [
            "compile"
        ],
        "parallel/test_tensor.py::test_two_ranks_on_one_gpu": ["offload"],
        "parallel/test_tensor.py::test_a_run_that_skips_steps_pauses_and_resumes_on_one_rank": [
            "acceleration",
            PAUSING,
            RESUMING,
        ],
    },
    SHARD: {
        "parallel/test_shard_weights.py::test_every_family_matches_stock": [CFG, ULYSSES, RING, TENSOR],
        "parallel/test_shard_weights.py::test_merged_loras_and_those_of_a_request": [LORAS, MERGED],
        "parallel/test_shard_weights.py::test_quantised_weights_give_the_same_bits_when_sharded": ["quant"],
        "parallel/test_shard_weights.py::test_a_single_file": [FILE],
        "parallel/test_shard_weights.py::test_compiled_blocks_share_their_graphs_as_they_do_unsharded": [
            "compile"
        ],
        "parallel/test_shard_weights.py::test_offloaded_ranks_each_upload_their_shards": ["offload"],
        "parallel/test_shard_weights.py::test_steps_that_the_cache_skips": ["acceleration"],
        "parallel/test_shard_weights.py::test_a_run_that_one_rank_saved_goes_on_and_can_be_paused": [
            PAUSING,
            RESUMING,
        ],
    },
}


def read_table():
    """Each cell's words before any comma, by row and column."""
    section = (ROOT / "docs/parallelism.md").read_text().split("## Combinations")[1].split("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", section.replace("`", ""), re.MULTILINE)
    (_, *keys), _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    assert tuple(keys) == KEYS
    cells = ((row, key, cell) for row, *own in rows for key, cell in zip(keys, own, strict=True))
    return {(row, key): cell.split(",")[0] for row, key, cell in cells if row != key}


TABLE = read_table()


@pytest.fixture(scope="module")
def flux(saved):
    return saved(FLUX.save, FLUX.form)


@pytest.fixture(scope="module")
def settings_of(flux, tmp_path_factory):
    """The settings of a model that each row and column stands for."""
    folder = tmp_path_factory.mktemp("combinations")
    lora, file = folder / "ink.safetensors", folder / "fp8.safetensors"
    layer = "transformer.transformer_blocks.0.attn.to_v"
    save_file(
        dict(zip((f"{layer}.lora_B.weight", f"{layer}.lora_A.weight"), factors(32, (32,), 0), strict=True)),
        lora,
    )
    (stored,) = (flux / "transformer").glob("*.safetensors")
    weight_files.write(file, load_file(stored), "scale_weight")
    return {
        **{key: {key: 2} for key in (CFG, ULYSSES, RING, TENSOR)},
        SHARD: {SHARD: True},
        LORAS: {"loras": {"ink": {"source": str(lora)}}, "lora_dir": str(folder)},
        MERGED: {"loras": {"ink": {"source": str(lora), "merge": True}}},
        "quant": {"quant": "int8"},
        FILE: {"components": {"transformer": str(file)}},
        "compile": {"compile": True},
        "offload": {"offload": "sequential"},
        "cuda_graphs": {"cuda_graphs": True},
        "acceleration": {"defaults": {"acceleration": "fast"}},
        PAUSING: {},  # both are on unless they are turned off
        RESUMING: {},
    }


def planned(flux, settings):
    config = read_settings({"models": [{"source": str(flux), **settings}], "vlm": None})
    [(model, _)], _ = plan_service(config, [Node("a", 8, 80.0)])
    return model


@pytest.mark.parametrize(("row", "key"), TABLE)
def test_start_up_agrees_with_the_table(flux, settings_of, row, key):
    others = ({CFG: 2} if key == SHARD and row not in (ULYSSES, RING) else {}) | settings_of[row]
    if TABLE[row, key] == "yes":
        layout = planned(flux, others | settings_of[key]).layout
        assert layout.as_settings().items() >= settings_of[key].items()
    else:
        assert TABLE[row, key] == "refused"
        planned(flux, others)  # so the key is the cause
        with pytest.raises(SetupError, match=key):
            planned(flux, others | settings_of[key])


def test_every_accepted_pair_is_run_by_a_test():
    run = {frozenset((row, key)) for key, tests in RUNS.items() for rows in tests.values() for row in rows}
    assert run == {frozenset(cell) for cell, word in TABLE.items() if word == "yes"}
    for file, name in (test.split("::") for tests in RUNS.values() for test in tests):
        assert re.search(rf"^def {name}\([^)]*\branks\b", (ROOT / "tests/models" / file).read_text(), re.M), (
            name
        )


@pytest.mark.parametrize("row", [MERGED, FILE])
def test_a_ring_gives_one_ranks_result(ranks, flux, settings_of, row):
    options = dict(settings_of[row])
    options["loras"] = {name: Lora(**lora) for name, lora in options.get("loras", {}).items()}
    plain, want = (shared(flux, **each).generate([FLUX.spec]).steps[-1] for each in ({}, options))
    assert relative_error(plain, want) > 10 * TOLERANCE
    for output in ranks.generate(ParallelLayout(ring=2), flux, [FLUX.spec], **options):
        assert relative_error(output.steps[-1], want) < TOLERANCE


def _with_and_without_pauses(mesh, folder, inputs, scratch):
    engine = denoiser_on(mesh, folder)
    return essence(interrupted(engine, inputs, scratch / str(mesh.sequence.rank))), essence(
        undisturbed(engine, inputs)
    )


def test_a_ring_pauses_anywhere(ranks, flux, tmp_path):
    inputs = inputs_for(shared(flux), [FLUX.spec])
    for got, want in ranks.run(ParallelLayout(ring=2), _with_and_without_pauses, flux, inputs, tmp_path):
        assert got == want
