"""`ring_parallel` in whole models, alone and with other settings."""

from dataclasses import replace

import pytest

from models.errors import SetupError
from models.loading.options import LoadOptions, Lora
from models.optimize.attention_choice import choose_backend
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import Axis, Mesh
from tests.gpu.cases import CASES, stock_result
from tests.models.families.video_parity import family_of
from tests.models.parity import TOLERANCE, relative_error, shared
from tests.tiny.lora import save_lora

RING_OF_3 = ParallelLayout(ring=3)
WITH_ULYSSES = ParallelLayout(sequence=2, ring=2)
WITH_CFG = ParallelLayout(cfg=2, ring=2)


@pytest.mark.parametrize(
    ("name", "size", "layouts"),
    [
        ("wan", {}, [RING_OF_3, WITH_ULYSSES, WITH_CFG]),
        (
            "wan-ti2v",
            {},
            [RING_OF_3, replace(RING_OF_3, shard_weights=True), ParallelLayout(ring=2, tensor=2)],
        ),
        ("ltx", {"width": 64, "num_frames": 5}, [RING_OF_3]),
        ("ltx2", {"width": 64, "num_frames": 7}, [RING_OF_3, WITH_ULYSSES]),
        ("cogvideox", {}, [RING_OF_3, WITH_ULYSSES]),
        ("flux", {}, [RING_OF_3, WITH_ULYSSES]),
        ("flux2-klein", {}, [RING_OF_3]),
    ],
)
def test_latents_match_stock(ranks, saved, name, size, layouts):
    case = replace(CASES[name], fields=CASES[name].fields | size)
    folder = saved(case.save, case.form)
    tokens = family_of(folder).memory("denoiser", LoadOptions()).activations.parts[0].tokens(case.spec)
    assert any(tokens % layout.token_shards for layout in layouts)
    want, _ = stock_result(case, folder, "cpu", None)
    options = {"family": case.options} if case.options else {}
    for layout in layouts:
        for output in ranks.generate(layout, folder, [case.spec], case.pictures, **options):
            assert output.trace.effective.items() >= layout.as_settings().items()
            assert relative_error(output.steps[-1], want) < TOLERANCE


@pytest.fixture(scope="module")
def wan(saved):
    return saved(CASES["wan"].save, CASES["wan"].form)


def test_a_lora_on_quantised_weights_gives_one_ranks_result(ranks, wan, tmp_path):
    options = {"quant": "int8", "loras": {"a": Lora(str(save_lora(wan, tmp_path, 1, transformer=["to_k"])))}}
    plain, adapted = CASES["wan"].spec, replace(CASES["wan"].spec, lora={"a": 1.0})
    without, want = (shared(wan, **options).generate([spec]).steps[-1] for spec in (plain, adapted))
    assert relative_error(without, want) > 10 * TOLERANCE
    for output in ranks.generate(RING_OF_3, wan, [adapted], **options):
        assert relative_error(output.steps[-1], want) < TOLERANCE


def test_bf16_rounds_no_worse_than_on_one_rank(ranks, wan):
    specs = [CASES["wan"].spec]
    exact, alone = (shared(wan, **options).generate(specs).steps[-1] for options in ({}, {"dtype": "bf16"}))
    output, *_ = ranks.generate(RING_OF_3, wan, specs, dtype="bf16")
    assert output.trace.effective["attention"] == "native"
    assert relative_error(output.steps[-1], exact) < 2 * relative_error(alone, exact)


@pytest.mark.parametrize("backend", ["_native_math", "onednn"])
def test_a_backend_without_the_log_sum_exp_is_refused(wan, backend):
    ring = Mesh(sequence=Axis(2, inner=(Axis(2), Axis())))
    with pytest.raises(SetupError, match=f"'{backend}' does not give the log-sum-exp that ring_parallel"):
        choose_backend(LoadOptions(attention=backend), family_of(wan), ring)
