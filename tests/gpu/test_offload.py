"""Offload and loading, by the stand-in's counters. It also refuses a missing wait between streams."""

import gc
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine, _to_bytes
from models.errors import GenerationError, OutOfMemory, SetupError
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.loading.options import LoadOptions
from models.memory.stage import Budget, ModuleSize, StageMemory
from models.optimize.offload import Offloader, pinning, transfer
from models.optimize.offload.blocks import spread
from models.parallel.mesh import Mesh
from models.spec import Spec
from tests.gpu.cases import CASES
from tests.models.parity import load
from tests.tiny.wan import save_wan

SPEC = Spec("a red circle", 32, 16, 5, 16, 3, guidance_scale=4.0, noise_seed=3)
BLOCKS = 8


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Wan with enough blocks to stream, in several shards."""
    folder = save_wan("2.1-t2v", tmp_path_factory.mktemp("wan"))
    cls, where = diffusers.WanTransformer3DModel, folder / "transformer"
    torch.manual_seed(0)
    deeper = cls.from_config(cls.load_config(where), num_layers=BLOCKS, ffn_dim=512)
    (where / "diffusion_pytorch_model.safetensors").unlink()
    deeper.save_pretrained(where, max_shard_size="400KB")
    return find_family(Checkpoint.open(str(folder)))


@pytest.fixture(scope="module")
def text(family):
    return TextEngine(family, LoadOptions(threads=1)).encode([SPEC])


@pytest.fixture(scope="module")
def size(family):
    model = Loader(family.checkpoint, LoadOptions(), Mesh()).model("transformer")
    total, block = (sum(t.nbytes for t in (*m.parameters(), *m.buffers())) for m in (model, model.blocks[0]))
    return ModuleSize("transformer", total, BLOCKS * block, block)


def on_gpu(**options):
    return LoadOptions(device="cuda", threads=1, **options)


def room_for(blocks, size):
    """At SPEC's number of frames. Each further frame takes the room of one block."""
    memory = StageMemory((size,), lambda spec, batch, tiled: spec.num_frames * size.largest_block)
    return Budget(memory.peak(SPEC, "sequential") + blocks * size.largest_block, memory)


def denoise(engine, text, spec=SPEC, between=lambda: None):
    for _ in range(engine.start([spec], text, None)):
        between()
        engine.step()
    between()
    latents, report = engine.finish()
    return latents.arrays["video"].data.tobytes(), report.trace.effective


@pytest.mark.parametrize(
    ("offload", "resident", "can_pin"),
    [("model", None, True), ("sequential", 0, True), ("sequential", 3, True), ("sequential", 3, False)],
)
def test_copies_go_one_way_on_a_second_stream_within_the_planned_peak(
    standin, family, text, size, offload, resident, can_pin, monkeypatch
):
    plain = DenoiseEngine(family, on_gpu())
    standin.reset()
    want, _ = denoise(plain, text)
    activations, other_h2d, other_blocking = standin.peak - size.total, standin.h2d, standin.blocking_h2d
    other_d2h, other_waits = standin.d2h, standin.syncs.total()
    del plain
    gc.collect()
    if not can_pin:
        monkeypatch.setattr(pinning, "host_memory", lambda: (2**30, 2**33))
        monkeypatch.setattr(transfer, "STAGING_BYTES", 2**14)  # so that tensors pass in several pieces
    budget = room_for(resident, size) if resident else None
    engine = DenoiseEngine(family, on_gpu(offload=offload, budget=budget))
    assert size.total <= standin.pinned <= 1.05 * size.total if can_pin else standin.pinned == 0
    assert standin.live == 0
    standin.reset()
    got, effective = denoise(engine, text)

    assert got == want
    moved = standin.h2d - other_h2d
    assert (standin.d2h, standin.blocking_h2d) == (other_d2h, other_blocking)
    assert standin.h2d_by_stream[0] == other_h2d
    assert standin.syncs.total() == other_waits or not can_pin  # the staging thread waits for its buffers
    assert (effective["offload_bytes_per_step"], effective["resident_blocks"]) == (moved // 3, resident)
    if offload == "model":
        assert (moved, standin.peak) == (size.total, size.total + activations)
    else:
        # Each later pass copies the streamed blocks again, and the last has prefetched for one more.
        again = (moved - size.total) / size.largest_block - 2 * (BLOCKS - resident)
        assert again in (1, 2)
        assert standin.peak == size.sequential_offload_bytes + resident * size.largest_block + activations


def test_the_next_streamed_block_is_on_its_way_before_a_block_computes(standin, family, text, size):
    engine = DenoiseEngine(family, on_gpu(offload="sequential"))
    copied = []
    for block in engine.loader.modules["transformer"].blocks:
        block.attn1.to_q.register_forward_pre_hook(lambda *_: copied.append(engine.offloader.bytes_moved))
    denoise(engine, text)
    rest = size.total - size.in_blocks
    assert copied == [rest + (ran + 2) * size.largest_block for ran in range(3 * BLOCKS)]


def test_resident_blocks_follow_each_request_and_stay_unless_the_gpu_is_shared(standin, family, text, size):
    options = on_gpu(offload="sequential", budget=room_for(5, size))
    engine = DenoiseEngine(family, options)
    first, second = denoise(engine, text)[1], denoise(engine, text)[1]
    assert (first["resident_blocks"], second["offload_bytes_per_step"]) == (5, 3 * size.largest_block)
    engine.start([replace(SPEC, num_frames=9)], text, None)
    assert (
        standin.live < size.sequential_offload_bytes + 1.5 * size.largest_block
    )  # before the activations need the room
    assert denoise(engine, text, replace(SPEC, num_frames=9))[1]["resident_blocks"] == 1
    engine.release()
    assert standin.emptied_at[-1] == 0
    denoise(DenoiseEngine(family, replace(options, shares_gpu=True)), text)
    assert standin.emptied_at[-1] == 0


def test_resident_blocks_are_evenly_spread_and_fill_the_room():
    assert spread([10] * 8, 25) == {3, 6}
    assert spread([10] * 8, 40) == {1, 3, 5, 7}
    assert (spread([10] * 3, 9), spread([10] * 3, 99)) == (set(), {0, 1, 2})
    assert spread([30, 30, 5, 5], 12) == {2, 3}


class Awkward(torch.nn.Module):
    """Blocks that share a weight, one that is only a list, and an order of its own."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(5))
        self.lists = torch.nn.ModuleList([torch.nn.ModuleList([torch.nn.Linear(8, 8)])])
        self.blocks[3].weight = self.blocks[0].weight

    def forward(self, x):
        for layer in (self.lists[0][0], *(self.blocks[i] for i in (4, 3, 2, 1, 0))):
            x = layer(x)
        return x


@pytest.mark.parametrize("arrives_on", ["cpu", "cuda"])
def test_tied_weights_lists_and_any_order_of_blocks(standin, family, arrives_on):
    model, x = Awkward().requires_grad_(False), torch.randn(2, 8)
    want, moved = model(x), []
    loader = Loader(family.checkpoint, on_gpu(offload="sequential"), Mesh())
    loader.adopt("transformer", model.to(arrives_on))
    offloader = Offloader(loader)
    assert standin.live == 0
    for _ in range(4):
        assert torch.equal(model(x.cuda()).cpu(), want)
        moved.append(offloader.bytes_moved)
    assert model.blocks[3].weight is model.blocks[0].weight
    in_blocks = sum(p.nbytes for p in model.parameters()) - model.blocks[0].weight.nbytes
    assert moved[3] - moved[2] == in_blocks  # the order has been learnt, so no copy is wasted
    offloader.release()  # or a prefetch would still be in flight when a later test collects the model


@pytest.mark.parametrize("name", ["wan-two-experts", "generic-sd3", "generic-whole"])
def test_release_between_any_steps_and_chunks_changes_nothing(gpu, name, tmp_path):
    case = CASES[name]
    folder, specs = case.save(case.form, tmp_path), [case.spec]
    want = load(folder, device="cuda").generate(specs)
    pipeline = load(folder, device="cuda", offload="sequential")

    def release(engine):
        engine.release()
        assert not any(p.is_cuda for module in engine.loader.modules.values() for p in module.parameters())

    for _ in range(pipeline.denoiser.start(specs, pipeline.text.encode(specs), None)):
        release(pipeline.denoiser)
        pipeline.denoiser.step()
    release(pipeline.denoiser)
    chunks = []
    for frames in pipeline.vae.decode(specs, pipeline.denoiser.finish()[0]):
        chunks.append(frames.pixels)
        release(pipeline.vae)
    assert np.array_equal(np.concatenate(chunks, axis=1), want.frames)


@pytest.mark.parametrize("ending", ["finish", "abandon", GenerationError, OutOfMemory])
def test_the_cache_is_emptied_after_the_runs_tensors_are_dropped(standin, family, text, ending):
    engine = DenoiseEngine(family, on_gpu(shares_gpu=True))
    weights = standin.live
    engine.start([SPEC], text, None)
    engine.step()
    assert standin.live > weights
    standin.reset()
    if ending in ("finish", "abandon"):
        getattr(engine, ending)()
    else:
        if ending is OutOfMemory:
            standin.limit = standin.live + 4096
        else:
            engine.loader.modules["transformer"].proj_out.bias.fill_(torch.nan)
        with pytest.raises(ending):
            engine.step()
    assert standin.emptied_at[-1] == weights


def test_a_clip_becomes_bytes_a_slice_at_a_time(standin, monkeypatch):
    monkeypatch.setattr("models.engines.vae.VALUES_PER_SLICE", 2 * 3 * 64)
    clip = torch.randn(2, 3, 41, 8, 8)
    want = ((clip / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 4, 1)
    assert torch.equal(_to_bytes(clip.cuda(), truncate=False), want)
    assert standin.peak < 1.2 * clip.nbytes


@pytest.mark.parametrize("quant", [None, "int8", "fp8"])
def test_weights_load_straight_to_the_gpu_and_already_quantised(standin, family, size, quant):
    model = Loader(family.checkpoint, on_gpu(quant=quant), Mesh()).model("transformer")
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    if quant:
        assert model.blocks[0].attn1.to_q.weight.qdata.element_size() == 1
        assert type(model.proj_out.weight) is torch.nn.Parameter
    assert standin.peak <= (0.75 if quant else 1) * size.total


def test_a_module_that_a_family_loads_itself_is_quantised_alike(standin, family, text, size, monkeypatch):
    want, _ = denoise(DenoiseEngine(family, on_gpu(quant="int8")), text)

    def on_the_host(loader, component, **_):
        cls = diffusers.WanTransformer3DModel
        return loader.adopt(component, cls.from_pretrained(loader.checkpoint.source, subfolder=component))

    monkeypatch.setattr(Loader, "model", on_the_host)
    standin.reset()
    before = standin.live
    engine = DenoiseEngine(family, on_gpu(quant="int8"))
    assert standin.peak - before <= 0.75 * size.total
    assert denoise(engine, text)[0] == want


@pytest.mark.parametrize("engine", [TextEngine, DenoiseEngine, VaeEngine])
def test_running_out_of_memory_while_loading_names_the_settings(standin, family, engine):
    standin.limit = 4096
    with pytest.raises(SetupError, match=r"out of GPU memory while loading.*offload") as caught:
        engine(family, on_gpu())
    assert ("quant" in str(caught.value)) == (engine is DenoiseEngine)


def test_bf16_is_refused_before_ampere(standin, family):
    standin.capability = (7, 5)
    for key in ("dtype", "vae_dtype"):
        with pytest.raises(SetupError, match=rf"Ampere.*7\.5; set {key}: fp16"):
            Loader(family.checkpoint, on_gpu(**{key: "bf16"}), Mesh())
    assert Loader(family.checkpoint, on_gpu(dtype="fp16"), Mesh()).dtype == torch.float16
