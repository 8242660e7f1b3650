import pytest
import torch

from models.sampling.preview import Previewer
from models.spec import Spec

CLIP, IMAGE = Spec("", 256, 128, 17, 8, 4), Spec("", 256, 128, 1, 8, 4)
# A spec; channels, frames, height and width; and how the pipeline lays those out.
LAYOUTS = {
    "wan": (CLIP, (16, 5, 16, 32), lambda x: x),
    "cogvideox": (CLIP, (16, 5, 16, 32), lambda x: x.transpose(0, 1)),
    "ltx": (CLIP, (128, 3, 4, 8), lambda x: x.flatten(1).T),
    "flux": (IMAGE, (64, 1, 8, 16), lambda x: x.flatten(1).T),
    "sd": (IMAGE, (4, 1, 16, 32), lambda x: x[:, 0]),
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_picture_shows_through_ninety_percent_noise(family):
    spec, shape, lay_out = LAYOUTS[family]
    generator = torch.Generator().manual_seed(0)
    noise, clean = torch.randn(shape, generator=generator), torch.zeros(shape)
    corner = torch.zeros(shape[2:], dtype=torch.bool)
    corner[: shape[2] // 2, : shape[3] // 4] = True
    clean[:, shape[1] // 2, corner] = torch.randn(shape[0], 1, generator=generator)

    previewer = Previewer(spec, lay_out(noise)[None])
    picture = previewer.picture(lay_out(0.9 * noise + 0.1 * clean)[None])
    assert picture.shape == (*shape[2:], 3)
    assert torch.equal(picture.float().mean(-1) > 160, corner)


def test_an_unknown_layout_has_no_preview_and_a_large_one_a_small_one():
    odd, large = torch.ones(1, 77, 8), torch.ones(1, 4, 128, 256)
    assert Previewer(IMAGE, odd).picture(odd) is None
    assert Previewer(IMAGE, large).picture(large).shape == (48, 96, 3)
