"""A tiny MAGI-2 in the released layout, on two ranks and two decoder replicas."""

import base64
import io

import av
import numpy as np
import pytest
from PIL import Image

from tests.service.support import make_clip, running
from tests.tiny.magi2 import save_magi2


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = {
        "source": str(save_magi2(tmp_path_factory.mktemp("magi2"), seconds=10)),
        "sequence_parallel": 2,
        "vae_parallel": 2,
        "deterministic": True,
    }
    args = {"models": [model], "vlm": None, "data_dir": str(tmp_path_factory.mktemp("data"))}
    application = {"name": "reelserve", "import_path": "reelserve.app:build", "args": args}
    with running({"applications": [application]}) as started:
        yield started


def png(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "teal").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({}, (96, 64)),
        ({"image": png(50, 40), "resolution": "272p", "output_width": 80, "output_height": 40}, (80, 40)),
    ],
    ids=["text", "picture"],
)
def test_a_clip_has_both_tracks_of_equal_length(service, fields, size):
    answer = make_clip(service, **fields)
    with av.open(answer["video_path"]) as file:
        (video,), (audio,) = file.streams.video, file.streams.audio
        assert (video.frames, video.average_rate, video.width, video.height) == (125, 12.5, *size)
        assert (audio.rate, audio.channels) == (44_100, 2)
        assert video.duration * video.time_base == audio.duration * audio.time_base == 10
        sound = np.concatenate([frame.to_ndarray() for frame in file.decode(audio)], axis=1)
    assert sound[:, 430_000:441_000].std() > 1e-3, "the sound is not padded to length"
    assert ("image_encode" in answer["stage_ms"]) == ("image" in fields)
    wanted = {
        "resolution": fields.get("resolution", "540p"),
        "sequence_parallel": 2,
        "vae_parallel": 2,
        "audio": True,
    }
    assert wanted.items() <= answer["effective"].items()


def test_deterministic_requests_repeat_to_the_byte(service):
    first, other, again = (make_clip(service, seed=seed, resolution="272p") for seed in (1, 2, 1))
    assert first["effective"]["deterministic"] is True
    assert first["video_sha256"] == again["video_sha256"] != other["video_sha256"]


@pytest.mark.parametrize(
    ("fields", "message"), [({"resolution": "1080p"}, "272p"), ({"image": png(300, 2)}, "narrow")]
)
def test_refusals(service, fields, message):
    answer = service.http.post("/v1/clips", json={"prompt": "a", **fields})
    assert answer.status_code == 400
    assert message in answer.json()["error"]
    job = service.http.post("/v1/videos", json={"prompt": "a", **fields})
    assert job.status_code == 400 and message in job.json()["error"]["message"]
