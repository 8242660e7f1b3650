"""The estimates for requests with pictures and videos against the stand-in's count, at released sizes.

Weights are left out of both, because they would hide an input that is not counted.
"""

import json
from dataclasses import replace
from functools import partial

import pytest

from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.parallel.mesh import Mesh
from models.spec.tasks import Condition
from tests.gpu import hollow_models
from tests.gpu.hollow_models import Counted, denoise, encode_picture
from tests.gpu.test_released_sizes import Comparison, options_of, request_of
from tests.released import released

PHOTO = Condition("reference_images", width=1600, height=1200, frames=1)


@pytest.fixture(autouse=True)
def hollow_weights(standin, monkeypatch):
    hollow_models.install(monkeypatch, standin)


def change(path, **values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def request_with(family, task, *conditions, **changes):
    """An input that has no size gets the request's."""
    spec = request_of(family, task=task, **changes)
    sized = (c if c.width else replace(c, width=spec.width, height=spec.height) for c in conditions)
    return replace(spec, conditions=tuple(sized))


def misses(standin, family, *specs):
    comparison, options = Comparison(standin, family), options_of(family)
    text = TextEngine(family, options).encode(specs[:1], [hollow_models.inputs_of(specs[0])])
    stage, memory = (
        Counted(standin, lambda: VaeEngine(family, options)),
        family.memory("vae_decoder", options),
    )
    encoded = {}
    for index, spec in enumerate(specs):
        if spec.conditions:
            encoded[index], count = stage.peak_of(partial(encode_picture, spec=spec))
            comparison.add("encoding", spec, memory.encoding(spec, 1, False), count - stage.weights)
    del stage
    stage = Counted(standin, lambda: DenoiseEngine(family, options, Mesh()))
    memory = family.memory("denoiser", options)
    assert memory.weights == pytest.approx(stage.weights, rel=0.01)
    for index, spec in enumerate(specs):
        count = stage.peak_of(partial(denoise, spec=spec, text=text, pictures=encoded.get(index)))[1]
        comparison.add("denoising", spec, memory.activations(spec, 1, False), count - stage.weights)
    return comparison.misses


def test_pictures_to_edit_that_are_larger_than_the_result(standin, tmp_path):
    family = find_family(Checkpoint.open(str(released("FLUX.2-klein-4B", tmp_path))))
    assert misses(standin, family, request_with(family, "edit", *[PHOTO] * 4, width=512, height=512)) == []


def test_vace_with_and_without_its_control_blocks(standin, tmp_path):
    folder, name = released("Wan2.1-T2V-1.3B-Diffusers", tmp_path), "WanVACETransformer3DModel"
    change(folder / "transformer/config.json", _class_name=name, vace_layers=list(range(0, 30, 2)))
    change(folder / "model_index.json", _class_name="WanVACEPipeline", transformer=["diffusers", name])
    family = find_family(Checkpoint.open(str(folder)))
    request = partial(request_with, family, num_frames=9, strength=1.0)
    control = request("control", Condition("control_video", frames=9), PHOTO, PHOTO)
    assert misses(standin, family, control, request("v2v", Condition("video", frames=9))) == []


def test_ltx_with_keyframes_a_video_and_two_stages(standin, tmp_path, monkeypatch):
    hollow_models.install_upsampler(monkeypatch)
    folder = released("LTX-Video-0.9.5", tmp_path)
    change(folder / "latent_upsampler/config.json", _class_name="LTXLatentUpsamplerModel")
    family = find_family(Checkpoint.open(str(folder)), options={"latent_upsampler": True, "distilled": True})
    request = partial(request_with, family, width=768, height=512, num_frames=33)
    specs = (
        request("keyframes", *(Condition("keyframes", frame, frames=1) for frame in (0, 9, 17, 32))),
        request("v2v", Condition("video", frames=33), strength=0.5),
        request("t2v", two_stage=True),
    )
    assert misses(standin, family, *specs) == []
