"""Pictures and video for the pipelines that run whole."""

import functools
import inspect

import diffusers
import numpy as np
import pytest
from PIL import Image

from models.errors import Refused, SetupError
from models.inputs import Inputs, Media
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from tests.models.families.image_parity import open_family, request, stock
from tests.models.parity import assert_matches, cached, picture, relative_error
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.generic_inputs import save_as
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

SIZE = (32, 16)
PICTURE, LAST = picture(), picture(20, 30)
RESIZED = PICTURE.resize(SIZE, Image.Resampling.LANCZOS)
MASK = Image.linear_gradient("L").resize(PICTURE.size)
VIDEO = [RESIZED.rotate(20 * frame) for frame in range(9)]
MEDIA = {"image": [PICTURE], "last_image": [LAST], "mask": [MASK], "reference_images": [PICTURE]}
MEDIA |= {"video": VIDEO, "control_video": VIDEO}
CLIP = {"num_frames": 9}
# The checkpoint that each is made from, and what differs in it.
SOURCES = {
    "QwenImageInpaint": (save_generic, "qwen-image", {}),
    "StableDiffusionImg2Img": (save_sd, "sd1", {}),
    "StableDiffusionInstructPix2Pix": (save_sd, "sd1", {"unet": {"in_channels": 8}}),
    "FluxControl": (save_flux, "dev", {"transformer": {"in_channels": 24, "out_channels": 12}}),
    "WanImageToVideo": (save_wan, "2.2-i2v-a14b", {}),
    "WanVideoToVideo": (save_wan, "2.1-t2v", {}),
    "CogVideoXFunControl": (save_cogvideox, "5b", {"transformer": {"in_channels": 8}}),
}
# The request's fields, the stock call's arguments, and the steps that run.
CASES = {
    "i2i": ("StableDiffusionImg2Img", {"strength": 0.7}, {"image": RESIZED}, 3),  # PNDM repeats a step
    "inpaint": ("QwenImageInpaint", {"strength": 0.5}, {"image": PICTURE, "mask_image": MASK}, 2),
    "edit": ("StableDiffusionInstructPix2Pix", {}, {"image": RESIZED}, 4),
    "control": ("FluxControl", {}, {"control_image": PICTURE}, 3),
    "control-video": ("CogVideoXFunControl", CLIP, {"control_video": VIDEO}, 3),
    "i2v": ("WanImageToVideo", CLIP, {"image": PICTURE}, 3),
    "flf2v": ("WanImageToVideo", CLIP, {"image": PICTURE, "last_image": LAST}, 3),
    "v2v": ("WanVideoToVideo", CLIP | {"strength": 0.7}, {"video": VIDEO}, 2),
}
small = functools.partial(request, width=SIZE[0], height=SIZE[1], guidance_scale=3.0)


@pytest.fixture(scope="module")
def folder(saved):
    def make(name):
        save, form, changes = SOURCES[name]
        return saved(save_as, f"{name}Pipeline", source=saved(save, form), **changes)

    return make


@cached
def ours(folder):
    return LocalPipeline(open_family(folder, "generic"), LoadOptions(threads=1))


def run(pipeline, spec):
    roles = pipeline.denoiser.card.inputs_of(spec.task).roles
    return pipeline.generate([spec], [Inputs(*(Media(role, MEDIA[role]) for role in roles))])


class Sizeless:
    """Lets `stock` call a pipeline that takes its size from the picture."""

    def __init__(self, pipeline):
        self.set_progress_bar_config = pipeline.set_progress_bar_config
        self._pipeline = pipeline

    def __call__(self, width, height, guidance_scale, **arguments):
        return self._pipeline(guidance_scale=guidance_scale, **arguments)


@pytest.mark.parametrize("case", CASES)
def test_matches_stock(folder, case):
    name, fields, arguments, steps = CASES[case]
    spec = small(task=case.removesuffix("-video"), **fields)
    ours(folder(name)).denoiser.card.grid.check(*SIZE, spec.num_frames)
    output = run(ours(folder(name)), spec)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder(name))
    if "width" not in inspect.signature(pipeline.__call__).parameters:
        pipeline = Sizeless(pipeline)
    strength = {"strength": spec.strength} if spec.strength else {}
    assert_matches(output, *stock(pipeline, spec, **arguments, **strength))
    assert (output.trace.effective["split"], output.trace.effective["steps_run"]) == ("whole", steps)


def test_cogvideox_is_not_asked_for_a_length_that_it_would_overshoot(folder):
    assert (
        open_family(folder("CogVideoXFunControl"), "generic").card.grid.num_frames.describe()
        == "8k+1 from 1 to 1025"
    )


def test_strength_starts_a_given_schedule_part_way(folder):
    """This pipeline does not tell its scheduler where it starts."""
    pipeline, fields = ours(folder("WanVideoToVideo")), {"task": "v2v", **CLIP}
    part = run(pipeline, small(sigmas=(0.9, 0.6, 0.3), strength=0.7, **fields))
    rest = run(pipeline, small(sigmas=(0.6, 0.3), steps=2, strength=1.0, **fields))
    assert len(part.steps) == 2
    assert relative_error(part.steps[0], rest.steps[0]) < 1e-6


@pytest.mark.parametrize(
    ("name", "task", "none", "one"),
    [("StableDiffusionImg2Img", "i2i", 0.3, 0.34), ("QwenImageInpaint", "inpaint", 0.0, 0.01)],
)
def test_a_strength_that_leaves_no_step_is_refused(folder, name, task, none, one):
    family = open_family(folder(name), "generic")
    assert family.skipped_steps(small(task=task, strength=one)) == 2
    with pytest.raises(Refused, match="leaves none of the 3 steps") as refusal:
        family.review(small(task=task, strength=none))
    assert refusal.value.param == "strength"


def test_an_input_that_would_be_dropped_is_refused(folder):
    masked = Inputs(Media("image", [PICTURE]), Media("mask", [MASK]))
    with pytest.raises(Refused, match="cannot do i2i with image, mask"):
        ours(folder("StableDiffusionImg2Img")).generate([small(task="i2i")], [masked])
    with pytest.raises(Refused, match="no room for last_image"):
        open_family(folder("WanImageToVideo"), "generic").review(small(task="flf2v"))
    for name in ("strength", "mask_image", "masked_image_latents"):
        with pytest.raises(SetupError, match="valid names"):
            open_family(folder("QwenImageInpaint"), "generic", arguments={name: 1})


def test_the_vae_may_have_another_dtype(gpu, folder):
    spec, source = small(task="inpaint", strength=0.5), folder("QwenImageInpaint")
    options = LoadOptions(threads=1, device="cuda", dtype="bf16", vae_dtype="fp32", offload="model")
    got, want = run(LocalPipeline(open_family(source, "generic"), options), spec), run(ours(source), spec)
    assert np.abs(got.frames.astype(int) - want.frames).mean() < 3
