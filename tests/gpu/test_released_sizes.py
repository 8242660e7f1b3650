"""Each stage's estimate against the stand-in's count, at released sizes. `pytest -s` prints both."""

from dataclasses import replace
from functools import partial

import pytest

from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.memory.stage import GIB, Budget
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import Mesh
from models.spec import Spec
from tests.gpu import hollow_models
from tests.gpu.hollow_models import Counted, decode, denoise, encode_picture
from tests.released import released

TOLERANCE = 0.2
HD = {"width": 1280, "height": 720}
# What each model's second request changes.
SECOND_REQUESTS = {
    "Wan2.1-T2V-1.3B-Diffusers": {"width": 320, "height": 320, "num_frames": 33},
    "Wan2.1-I2V-14B-480P-Diffusers": {"width": 640, "height": 368, "num_frames": 17},
    "Wan2.2-TI2V-5B-Diffusers": {"width": 832, "height": 480, "num_frames": 49, "task": "i2v"},
    "LTX-Video": {"width": 512, "height": 512, "num_frames": 49},
    "LTX-Video-0.9.7-distilled": {"width": 1216, "height": 704, "num_frames": 121, "task": "i2v"},
    "LTX-2": {"width": 1280, "height": 704, "num_frames": 241, "task": "i2v"},
    "CogVideoX-2b": {"width": 480, "height": 320, "num_frames": 17},
    "CogVideoX1.5-5B-I2V": {"width": 768, "height": 480, "num_frames": 49},
    "FLUX.1-dev": {"width": 2048, "height": 1536},
    "FLUX.2-klein-4B": {"width": 1536, "height": 2048},
    "stable-diffusion-v1-4": {"width": 1024, "height": 768},
    "sdxl-turbo": {"width": 1024, "height": 1024, "guidance_scale": 5.0},
    "stable-diffusion-3.5-large": {"width": 1536, "height": 1280},
}


@pytest.fixture(autouse=True)
def hollow_weights(standin, monkeypatch):
    hollow_models.install(monkeypatch, standin)


def open_released(name, folder, family="auto"):
    return find_family(Checkpoint.open(str(released(name, folder))), family)


def request_of(family, **changes):
    """Two steps, because the second has the solver's history."""
    card = family.card
    fields = {**card.defaults, "task": card.tasks[0], "audio": bool(card.sample_rate), "steps": 2, **changes}
    return Spec(hollow_models.LONG_PROMPT, **fields)


def options_of(family, **changes):
    return LoadOptions("cuda", family.card.dtype, threads=1, **changes)


class Comparison:
    """Collects every miss, so that one run shows them all."""

    def __init__(self, standin, family):
        self.standin, self.family, self.misses = standin, family, []

    def add(self, label, spec, estimate, count):
        size = f"{spec.width}x{spec.height}x{spec.num_frames} {spec.task}"
        line = f"{size} {label}: estimate {estimate / GIB:.2f} GiB, count {count / GIB:.2f}"
        print(f"{self.family.checkpoint.source.rpartition('/')[2]} {line} ({estimate / count:.2f})")
        if abs(estimate / count - 1) > TOLERANCE:
            self.misses.append(line)

    def text(self, spec):
        options = options_of(self.family)
        stage = Counted(self.standin, lambda: TextEngine(self.family, options))
        text, count = stage.peak_of(lambda engine: engine.encode([spec]))
        self.add("text_encoder", spec, self.family.memory("text_encoder", options).peak(spec), count)
        return text

    def pictures(self, spec):
        """Returns the count too, since the stage's peak is that or the decode's."""
        stage = Counted(self.standin, lambda: VaeEngine(self.family, options_of(self.family)))
        return stage.peak_of(partial(encode_picture, spec=spec))

    def denoiser(self, specs, texts, pictures, mesh=Mesh(), **changes):  # noqa: B008
        options = options_of(self.family, **changes)
        memory = self.family.memory("denoiser", options, mesh.cfg.size, mesh.sequence.size)
        stage = Counted(self.standin, lambda: DenoiseEngine(self.family, options, mesh))
        for spec, text, picture in zip(specs, texts, pictures, strict=True):
            latents, count = stage.peak_of(partial(denoise, spec=spec, text=text, pictures=picture))
            estimate = memory.peak(spec, options.offload)
            self.add("denoiser", spec, estimate, count)
            yield latents

    def vae(self, specs, latents, encodes, **changes):
        options = options_of(self.family, **changes)
        memory, tiled = self.family.memory("vae_decoder", options), bool(options.vae_tiling)
        stage = Counted(self.standin, lambda: VaeEngine(self.family, options))
        for spec, own, encode in zip(specs, latents, encodes, strict=True):
            count = stage.peak_of(partial(decode, spec=spec, latents=own))[1]
            # A picture is encoded in tiles only if it would not fit, so that count is the untiled stage's.
            count = count if tiled else max(count, encode)
            self.add("vae tiled" if tiled else "vae", spec, memory.peak(spec, tiled=tiled), count)

    def all_stages(self, specs, mesh=Mesh()):  # noqa: B008
        guided = {self.family.card.guided(spec): spec for spec in specs}
        by_guidance = {key: self.text(spec) for key, spec in guided.items()}
        texts = [by_guidance[self.family.card.guided(spec)] for spec in specs]
        encoded = [self.pictures(spec) if spec.task == "i2v" else (None, 0) for spec in specs]
        pictures, encodes = zip(*encoded, strict=True)
        latents = list(self.denoiser(specs, texts, pictures, mesh))
        self.vae(specs, latents, encodes, vae_tiling=False)
        if self.family.memory("vae_decoder", options_of(self.family)).can_tile:
            self.vae(specs, latents, encodes, vae_tiling=True)
        return self.misses


@pytest.mark.parametrize("name", SECOND_REQUESTS)
def test_every_stage_at_the_default_request_and_another(standin, name, tmp_path):
    family = open_released(name, tmp_path)
    specs = [request_of(family), request_of(family, **SECOND_REQUESTS[name])]
    assert Comparison(standin, family).all_stages(specs) == []


def test_magi2_on_one_rank_of_four(standin, first_rank, monkeypatch):
    family = find_family(Checkpoint.open("sand-ai/MAGI-2-preview"))
    hollow_models.install_magi2(monkeypatch)
    specs = [request_of(family), request_of(family, width=448, height=256)]
    specs = [replace(spec, negative_prompt=spec.prompt) for spec in specs]
    assert Comparison(standin, family).all_stages(specs, first_rank(ParallelLayout(1, 4))) == []


def test_a_pipeline_that_runs_whole(standin, tmp_path):
    family = open_released("LTX-Video", tmp_path, "generic")
    comparison, spec = Comparison(standin, family), request_of(family, num_frames=49)
    text = TextEngine(family, options_of(family)).encode([spec])
    list(comparison.denoiser([spec], [text], [None]))
    assert comparison.misses == []


@pytest.fixture
def wan_14b(standin, tmp_path):
    family = open_released("Wan2.1-T2V-14B-Diffusers", tmp_path)
    comparison, spec = Comparison(standin, family), request_of(family, **HD, steps=1)
    return comparison, [spec], [comparison.text(spec)], [None]


def test_one_rank_of_two_by_four(wan_14b, first_rank):
    comparison, *request = wan_14b
    list(comparison.denoiser(*request, first_rank(ParallelLayout(2, 4))))
    assert comparison.misses == []


@pytest.mark.parametrize(
    "layout", [ParallelLayout(ring=3), ParallelLayout(sequence=2, ring=2)], ids=["ring", "with ulysses"]
)
def test_one_rank_of_a_ring(standin, first_rank, tmp_path, layout):
    """FLUX, because its peak is in attention."""
    family = open_released("FLUX.1-dev", tmp_path)
    comparison, spec = Comparison(standin, family), request_of(family, width=2048, height=2048, steps=1)
    list(comparison.denoiser([spec], [comparison.text(spec)], [None], first_rank(layout)))
    assert comparison.misses == []


def test_sequential_offload(wan_14b):
    comparison, *request = wan_14b
    list(comparison.denoiser(*request, offload="sequential"))
    assert comparison.misses == []


def test_resident_blocks_fill_a_budget_and_stay_within_it(standin, wan_14b):
    comparison, (spec,), (text,), _ = wan_14b
    family, options = comparison.family, options_of(comparison.family, offload="sequential")
    budget = Budget(21 * GIB, family.memory("denoiser", options))
    stage = Counted(standin, lambda: DenoiseEngine(family, replace(options, budget=budget)))
    count = stage.peak_of(partial(denoise, spec=spec, text=text))[1]
    comparison.add("denoiser with resident blocks", spec, budget.bytes, count)
    assert 0.9 * budget.bytes < count <= budget.bytes
