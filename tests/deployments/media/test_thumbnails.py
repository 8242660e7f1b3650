import io

import numpy as np
import pytest
from PIL import Image

from deployments.media.clip_formats import MEDIA_TYPES, ClipFormat
from deployments.media.provenance import Provenance
from deployments.media.thumbnails import last_frame, spritesheet, thumbnail
from tests.deployments.media.samples import tone, write_clip


@pytest.mark.parametrize("name", MEDIA_TYPES)
@pytest.mark.parametrize(("count", "size"), [(1, (700, 16)), (5, (32, 16)), (260, (16, 16))])
def test_the_right_frames_in_the_right_colours(tmp_path, name, count, size):
    colours = np.linspace([220, 30, 30], [30, 180, 60], count).astype(np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (count, 16, 16, 3))
    sound = tone(440, 1, 8000) if ClipFormat(name).has_sound and count == 5 else None
    video = io.BytesIO(write_clip(tmp_path, name, frames, size=size, sound=sound))
    first, sheet, last = (
        Image.open(io.BytesIO(data))
        for data in (
            thumbnail(video, name),
            spritesheet(video, count, name),
            last_frame(video, name, Provenance("m")),
        )
    )
    assert (first.format, sheet.format, last.format) == ("WEBP", "JPEG", "PNG")
    assert (first.width, last.size, last.mode) == (min(size[0], 640), size, "RGB")
    assert last.text["Comment"].endswith("model m")
    assert first.getpixel((4, 4)) == pytest.approx(colours[0].tolist(), abs=5)
    assert last.getpixel((4, 4)) == pytest.approx(colours[-1].tolist(), abs=3)
    x = 4 if count < 16 else sheet.width - 4
    assert sheet.getpixel((x, sheet.height - 3)) == pytest.approx(colours[-1].tolist(), abs=8)
