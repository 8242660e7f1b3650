"""How a request's pictures count before and after they are decoded, and when they are encoded in tiles."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.memory.editing import edited_pictures
from models.memory.stage import Budget, LoraMemory
from models.optimize.tiling import VaeTiling
from models.spec import Spec
from models.spec.tasks import Condition
from tests.released import released
from tests.tiny.ltx import save_ltx, save_ltx_upsampler

BF16 = LoadOptions("cuda", "bf16")
EDITORS = {
    "klein": ("FLUX.2-klein-4B", {}),
    "kontext": ("FLUX.1-dev", {"kontext": True}),
    "unscaled": ("FLUX.1-dev", {"kontext": True, "auto_resize": False}),
}


def editor(name, folder):
    model, options = EDITORS[name]
    return find_family(Checkpoint.open(str(released(model, folder))), options=options)


def edit(family, size, side=512):
    picture = Condition("reference_images", width=size[0], height=size[1], frames=int(size[0] > 0))
    return family.card.default_spec(task="edit", width=side, height=side, conditions=(picture,))


@pytest.mark.parametrize("name", EDITORS)
def test_a_picture_counts_as_the_model_sees_it_and_never_less_than_before_decoding(name, tmp_path):
    family = editor(name, tmp_path)
    memory = pickle.loads(pickle.dumps(family.memory("denoiser", BF16)))
    for size in (64, 64), (300, 660), (4000, 3000):
        spec = edit(family, size)
        assert edited_pictures(family).sizes(spec) == [family.reference_size(size)]
        assert memory.peak(edit(family, (0, 0))) <= memory.peak(spec)
        assert memory.peak(replace(spec, task="t2v", conditions=())) < memory.peak(spec)


def test_the_pictures_size_decides_whether_it_is_encoded_in_tiles(tmp_path):
    family = editor("unscaled", tmp_path)
    memory = family.memory("vae_decoder", BF16)
    budget = Budget(memory.peak(edit(family, (1024, 1024), 1024)), memory)
    vae, options = SimpleNamespace(use_tiling=False), replace(BF16, budget=budget)
    tiling = VaeTiling(SimpleNamespace(modules={"vae": vae}, options=options, device=torch.device("cuda")))
    large = edit(family, (2048, 2048))
    assert tiling.for_picture(large) and not tiling.for_decode(large, 1)
    assert not budget.fits(large, "none", False) and budget.fits(large, "none", None)
    small = edit(family, (1200, 800), 2048)
    assert tiling.for_decode(small, 1) and not tiling.for_picture(small)
    whole = memory.weights + memory.encoding(small, 1, False)
    assert whole <= budget.peak(small, "none", None)


def test_the_upsamplers_weights_are_read_from_its_own_folder(saved):
    folder, checkpoint = saved(save_ltx_upsampler, "spatial"), Checkpoint.open(str(saved(save_ltx, "0.9.5")))
    [file] = folder.rglob("*.safetensors")
    plain, with_upsampler = (
        find_family(checkpoint, options=options).memory("denoiser", LoadOptions()).weights
        for options in ({}, {"latent_upsampler": str(folder)})
    )
    assert with_upsampler - plain == sum(tensor.nbytes for tensor in load_file(file).values())


def test_the_second_stages_lora_counts_only_with_two_stages():
    loras, spec = LoraMemory((("distilled", 7), ("ink", 2)), 0, "distilled"), Spec("a", 64, 64, 9, 24, 8)
    assert [loras.for_request(replace(spec, two_stage=on)) for on in (False, True)] == [0, 7]
