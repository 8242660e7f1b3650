"""A saved run from other weights, or one that does not fit, starts over with a warning."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.engines.denoise import DenoiseEngine
from models.loading.digest import RUN_LENGTH, RUNS, tensor_digest
from models.loading.options import LoadOptions, Lora
from models.optimize.packed import PackedWeight
from tests.gpu.cases import CASES
from tests.models.parity import load, shared
from tests.models.pausing import essence, finish, inputs_for, saved_after, undisturbed
from tests.tiny.lora import save_lora

CASE = CASES["wan-i2v"]


@pytest.fixture(scope="module")
def folder(saved):
    return saved(CASE.save, CASE.form)


@pytest.fixture(scope="module")
def inputs(folder):
    return inputs_for(shared(folder), [CASE.spec], CASE.pictures)


@pytest.fixture(scope="module")
def state(folder, inputs):
    return saved_after(shared(folder).denoiser, inputs, 1)


def assert_starts_over(engine, inputs, state, cause):
    total = engine.start(*inputs, state)
    assert engine.steps_done == 0
    got = finish(engine, total)
    for notes in got[1].notes:
        assert notes.warnings.pop() == f"denoising started over, because the saved state {cause}"
    assert essence(got) == essence(undisturbed(engine, inputs))


def change_one_tensor(component):
    file = sorted(component.glob("*.safetensors"))[0]
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[min(tensors)].view(-1)[-1] += 0.5
    file.unlink()
    save_file(tensors, file, {"format": "pt"})


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_copy_of_the_checkpoint_and_a_stored_request_are_the_same(folder, state, tmp_path):
    pipeline = load(shutil.copytree(folder, tmp_path / "copy"))
    inputs = inputs_for(pipeline, [replace(CASE.spec, guidance_scale=4)], CASE.pictures)
    pipeline.denoiser.start(*inputs, state)
    assert pipeline.denoiser.steps_done == 1


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda copy: change_one_tensor(copy / "transformer"), "denoiser weights"),
        (lambda copy: change_one_tensor(copy / "text_encoder"), "text encoder weights"),
        (lambda copy: change_one_tensor(copy / "vae"), "picture encoder weights"),
        (lambda copy: change_json(copy / "transformer/config.json", eps=0.01), "denoiser config"),
        (
            lambda copy: change_json(copy / "scheduler/scheduler_config.json", flow_shift=9),
            "scheduler config",
        ),
    ],
)
def test_a_changed_checkpoint(change, what, folder, state, tmp_path):
    change(copy := shutil.copytree(folder, tmp_path / "copy"))
    pipeline = load(copy)
    inputs = inputs_for(pipeline, [CASE.spec], CASE.pictures)
    assert_starts_over(pipeline.denoiser, inputs, state, f"differs in its {what}")


@pytest.mark.parametrize(
    ("options", "what"),
    [({"dtype": "bf16"}, "dtype, denoiser weights"), ({"quant": "int8"}, "quant, denoiser weights")],
)
def test_other_load_options(options, what, folder, inputs, state):
    family = shared(folder).denoiser.family
    engine, another = (DenoiseEngine(family, LoadOptions(threads=1, **options)) for _ in range(2))
    assert_starts_over(engine, inputs, state, f"differs in its {what}")
    total = another.start(*inputs, saved_after(engine, inputs, 1))
    assert essence(finish(another, total)) == essence(undisturbed(engine, inputs))


def test_other_family_options(folder, inputs, state):
    family = replace(shared(folder).denoiser.family, distilled=True)
    engine = DenoiseEngine(family, LoadOptions(threads=1))
    assert_starts_over(engine, inputs, state, "differs in its family options")


@pytest.mark.parametrize("merge", [False, True])
def test_another_file_under_a_loras_name(merge, folder, inputs, tmp_path):
    def engine(seed):
        file = save_lora(folder, tmp_path / str(seed), seed, transformer=["to_v"])
        options = LoadOptions(threads=1, loras={"ink": Lora(str(file), merge=merge)})
        return DenoiseEngine(shared(folder).denoiser.family, options)

    inputs = [replace(CASE.spec, lora={} if merge else {"ink": 1.0})], *inputs[1:]
    assert_starts_over(engine(1), inputs, saved_after(engine(0), inputs, 1), "differs in its LoRAs")


def test_another_request_warns_each_item(folder, state):
    pipeline = shared(folder)
    inputs = inputs_for(pipeline, [CASE.spec, CASE.spec.item(1)], CASE.pictures * 2)
    assert_starts_over(pipeline.denoiser, inputs, state, "differs in its request")


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: replace(state, step=3),
        lambda state: replace(state, arrays={}),
        lambda state: replace(state, values={}),
        lambda state: replace(state, values=state.values | {"state": {"set": []}}),
        lambda state: replace(state, values=state.values | {"spans": None}),  # it is read last
    ],
)
def test_a_state_that_does_not_fit(damage, folder, inputs, state):
    assert_starts_over(shared(folder).denoiser, inputs, damage(state), "does not fit this model's sampler")


def test_a_tensors_digest_follows_its_values_and_not_their_layout():
    large = torch.randn(3 * RUNS, RUN_LENGTH)
    assert tensor_digest(large) == tensor_digest(large.T.contiguous().T)
    assert tensor_digest(large) != tensor_digest(large * 1.001)
    codes = large.to(torch.float8_e4m3fn)
    packed = (
        PackedWeight(codes, torch.full([len(codes), 1], s), None, codes.shape, large.dtype) for s in (1, 2)
    )
    assert len(set(map(tensor_digest, packed))) == 2


def test_any_kind_of_tensor_that_a_plugin_adopts_has_a_digest():
    plain = torch.eye(3)
    kinds = [plain.to_sparse(), plain.cfloat(), plain.bool(), plain.to("meta"), plain[0, 0], plain[:0]]
    kinds.append(torch.quantize_per_tensor(plain, 0.1, 0, torch.qint8))
    assert len(set(map(tensor_digest, kinds))) == len(kinds)
