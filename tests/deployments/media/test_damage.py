"""A damaged file gives a picture or a refusal, and never another error."""

import random

import pytest

from deployments.media.pictures import load_picture
from deployments.media.videos import sample_video
from models.errors import Refused
from tests.deployments.media.samples import FILES, read


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_changed_bytes(name):
    chance = random.Random(name)
    for _ in range(12):
        data = bytearray(read(name))
        for _ in range(3):
            data[chance.randrange(min(len(data), 1500))] = chance.randrange(256)
        try:
            if FILES[name]["send_as"] == "image":
                assert load_picture(bytes(data)).mode == "RGB"
            else:
                assert sample_video(bytes(data), 1, 4, 64).frames[0].mode == "RGB"
        except Refused as refusal:
            assert any(word in str(refusal) for word in ("image", "video"))


def test_a_cut_animation_is_refused_as_a_video():
    with pytest.raises(Refused, match="truncated"):
        sample_video(read("animated.gif")[:-100], 1, 4, 64)
