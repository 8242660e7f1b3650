"""Every family on the device in bf16, against its own float32 run on the CPU."""

import contextlib
import copy
import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.engines.denoise import DenoiseEngine
from models.errors import OutOfMemory, SetupError
from models.loading.options import LoadOptions
from tests.gpu.cases import CASES, stock_result
from tests.gpu.devices import any_gpu
from tests.gpu.standin import state
from tests.models.families.video_parity import family_of
from tests.models.isolation import isolated
from tests.models.parity import TOLERANCE, load, relative_error
from tests.tiny.generic import save_generic

ENGINES = ("text", "denoiser", "vae")
ON_DEVICE = {"device": "cuda", "dtype": "bf16"}


class Model:
    """One checkpoint, and the pipelines and results that its tests share."""

    def __init__(self, case, folder):
        self.case, self.folder = case, case.save(case.form, folder)
        self.on_cpu = self.load()
        self.exact = self.run(self.on_cpu)
        self.stock_exact = case.stock and stock_result(case, self.folder, "cpu", torch.float32)

    def load(self, **options):
        return load(self.folder, family=self.case.options, **options)

    def run(self, pipeline, seeds=1):
        return pipeline.generate([self.case.spec.item(k) for k in range(seeds)], self.case.pictures * seeds)

    def move_to_device(self, gpu):
        """Runs once in bf16, and notes the bytes that the pipeline holds on the device afterwards."""
        before, self.on_device = gpu.allocated(), self.load(**ON_DEVICE)
        self.bf16 = self.run(self.on_device)
        self.held = gpu.allocated() - before

    def run_with(self, seeds=1, **engines):
        """The output of the pipeline on the device, with some of its engines replaced."""
        pipeline = copy.copy(self.on_device)
        vars(pipeline).update(engines)
        return self.run(pipeline, seeds)

    def run_on_device(self, gpu, **options):
        """The output, and the bytes that the pipeline holds on the device afterwards."""
        before = gpu.allocated()
        pipeline = self.load(**ON_DEVICE, **options)
        return self.run(pipeline), gpu.allocated() - before

    def errors(self, latents, frames, exact=None):
        """Relative in the last latents, and in levels of 255 in the frames."""
        exact = exact or self.exact
        levels = np.sqrt(np.mean((frames.astype(float) - exact.frames) ** 2))
        return np.array([relative_error(latents, exact.steps[-1]), levels])

    def errors_of(self, output, exact=None):
        return self.errors(output.steps[-1], output.frames, exact)


@pytest.fixture(scope="module", params=CASES)
def on_cpu(request, tmp_path_factory):
    return Model(CASES[request.param], tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def gpu(on_cpu):
    """One device for all of a checkpoint's tests. It comes after `on_cpu`, which the stand-in would slow."""
    with any_gpu() as device:
        yield device


@pytest.fixture(scope="module")
def model(on_cpu, gpu):
    with isolated():
        on_cpu.move_to_device(gpu)
    yield on_cpu
    del on_cpu.on_device


def assert_same(output, want):
    assert torch.equal(output.steps[-1], want.steps[-1])
    assert np.array_equal(output.frames, want.frames)
    assert np.array_equal(output.sound, want.sound)


def test_bf16_is_as_accurate_as_the_stock_pipeline(model, gpu):
    ours, effective = model.errors_of(model.bf16), model.bf16.trace.effective
    assert (effective["device"], effective["dtype"]) == ("cuda", "bf16")
    assert model.exact.frames.std() > 2, "a flat picture would match anything"
    assert model.bf16.report.noise_sha256 == model.exact.report.noise_sha256
    if model.case.stock:
        assert model.errors(*model.stock_exact)[0] < TOLERANCE, "the stock pipeline ran another request"
        dtypes = {"default": torch.bfloat16}
        if effective.get("vae_dtype") == "fp32":
            dtypes["vae"] = torch.float32
        baseline = model.errors(*stock_result(model.case, model.folder, "cuda", dtypes))
    else:  # MAGI-2 has none, so this shows only that the device adds no error to bf16's own
        baseline = model.errors_of(model.run(model.load(dtype="bf16")))
    assert ours[0] > 0
    assert (ours <= 1.5 * baseline).all(), (ours, baseline)


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offload_changes_no_number_and_frees_the_device(model, gpu, offload):
    weights = sum(
        weight.numel() * 2
        for stage in ENGINES
        for module in getattr(model.on_cpu, stage).loader.modules.values()
        for weight in module.parameters()
    )
    output, held = model.run_on_device(gpu, offload=offload)
    assert held <= model.held - weights / 2  # buffers and rotary tables may stay
    assert_same(output, model.bf16)


@pytest.mark.parametrize(
    ("quant", "offload"), [("int8", "sequential"), ("fp8", "none"), ("int8-dynamic", "model")]
)
def test_quantised_weights_stay_close(model, gpu, quant, offload):
    if quant == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs compute capability 8.9")
    if model.case is CASES["magi2"]:
        with pytest.raises(SetupError, match="quant"):
            model.load(**ON_DEVICE, quant=quant, offload=offload)
        return
    options = LoadOptions(threads=1, **ON_DEVICE, quant=quant, offload=offload)
    output = model.run_with(denoiser=DenoiseEngine(family_of(model.folder, **model.case.options), options))
    assert output.trace.effective["quant"] == quant
    assert 0 < relative_error(output.steps[-1], model.bf16.steps[-1]) < 0.1


def test_a_step_waits_for_the_device_once(model, gpu):
    """The first step may wait more often: it builds the tables and caches that the others use."""
    if gpu.real or model.case.save is save_generic:
        pytest.skip("only the stand-in counts waits, and the generic family runs diffusers' own loop")
    pipeline, pictures = model.on_device, model.case.pictures
    specs = [replace(model.case.spec, steps=5, step_dump=False)]
    encoded = pipeline.vae.encode(specs, pictures) if pictures else None
    steps = pipeline.denoiser.start(specs, pipeline.text.encode(specs), encoded)
    try:
        pipeline.denoiser.step()
        state.device.reset()
        for _ in range(steps - 1):
            pipeline.denoiser.step()
        assert state.device.syncs.total() == steps - 1, dict(state.device.syncs)
    finally:
        pipeline.denoiser.abandon()


def test_each_stage_alone_on_the_cpu(model, gpu):
    """Over several seeds, because one tiny clip's pixel error varies threefold with the rounding."""
    seeds = min(4, model.on_cpu.text.card.max_batch)
    exact = model.run(model.on_cpu, seeds)
    on_device = model.errors_of(model.run_with(seeds), exact)
    for stage in ENGINES:
        errors = model.errors_of(model.run_with(seeds, **{stage: getattr(model.on_cpu, stage)}), exact)
        assert (errors <= 1.5 * on_device).all(), (stage, errors)


@contextlib.contextmanager
def before_each_layer(engine, call):
    with contextlib.ExitStack() as hooks:
        for module in engine.loader.modules.values():
            for layer in module.modules():
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: call()))
        yield


def fill_the_device_after(count):
    calls = itertools.count()

    def allocate():
        if next(calls) >= count:
            torch.empty(2**48, dtype=torch.uint8, device="cuda")

    return allocate


def test_out_of_memory_in_any_stage_leaves_nothing_behind(model, gpu):
    pipeline = model.load(**ON_DEVICE)  # its own, since what earlier tests made is frozen and never collected
    # A pipeline that cannot be split has all its weights in the denoiser.
    layers = {engine: [] for stage in ENGINES if (engine := getattr(pipeline, stage)).loader.modules}
    with contextlib.ExitStack() as counting:
        for engine, calls in layers.items():
            counting.enter_context(before_each_layer(engine, functools.partial(calls.append, 1)))
        first = model.run(pipeline)
    resting = gpu.allocated()
    for engine, calls in layers.items():
        with (
            before_each_layer(engine, fill_the_device_after(len(calls) * 3 // 4)),
            pytest.raises(OutOfMemory, match=engine.name),
        ):
            model.run(pipeline)
        pipeline.denoiser.abandon()  # as the coordinator does
        assert gpu.allocated() <= resting, engine.name
    assert_same(model.run(pipeline), first)
