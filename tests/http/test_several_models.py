"""One service with several tiny models: two with sound, and an image model of the user's own family."""

import base64
import io

import diffusers
import numpy as np
import pytest
from PIL import Image

from models.spec import Spec
from tests.http.calls import make_clip
from tests.http.server import serving
from tests.media import png, track_seconds
from tests.models.parity import run_stock
from tests.tiny.flux import save_flux
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.magi2 import save_magi2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    save_ltx2("2.0", root / "ltx2")
    save_flux("schnell", root / "flux")
    return root


@pytest.fixture(scope="module")
def service(folder, tmp_path_factory):
    own_family = {"family": "tests.http.own_family:open_family", "options": {"side": 16}}
    models = [
        {"source": str(folder / "ltx2"), "name": "org/sound"},
        {"source": str(folder / "flux"), **own_family},
        {"source": str(save_magi2(tmp_path_factory.mktemp("magi2"), seconds=10)), "name": "magi2"},
    ]
    args = {"models": [model | {"threads": 1} for model in models], "vlm": None, "answer": "b64"}
    with serving(args | {"data_dir": str(folder / "data")}) as service:
        yield service


def test_sound_is_as_long_as_the_picture(service):
    fields = {"model": "org/sound", "width": 32, "height": 32, "num_frames": 25, "fps": 12.5, "steps": 2}
    clip = make_clip(service, **fields)
    seconds = track_seconds(base64.b64decode(clip["video_b64"]))
    assert seconds == pytest.approx({"video": 2, "audio": 2}, abs=0.002)
    assert clip["stage_ms"]["audio_decode"] > 0
    assert clip["effective"]["audio"] is True
    assert list(track_seconds(base64.b64decode(make_clip(service, audio=False, **fields)["video_b64"]))) == [
        "video"
    ]


def test_an_image_model_of_the_users_own_family_beside_the_video_models(service, folder):
    client = service.openai
    assert [(m.id, m.family) for m in client.models.list()] == [
        ("org/sound", "ltx2"),
        ("flux", "own"),
        ("magi2", "magi2"),
    ]
    answer = client.images.generate(model="flux", prompt="a red circle", n=2, extra_body={"seed": 1})
    got = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[1].b64_json))))
    stock = diffusers.FluxPipeline.from_pretrained(folder / "flux")
    length = answer.effective.get("options", {}).get("max_sequence_length", 512)
    spec = Spec("a red circle", 16, 16, 1, 1, 4, noise_seed=2)
    _, want = run_stock(stock, spec, guidance_scale=0, max_sequence_length=length)
    assert np.abs(got - want.images[0] * 255).max() < 0.6


@pytest.mark.parametrize(
    ("fields", "message"), [({"resolution": "1080p"}, "272p"), ({"image": png(300, 2)}, "narrow")]
)
def test_magi2s_refusals(service, fields, message):
    answer = service.http.post("/v1/clips", json={"model": "magi2", "prompt": "a", **fields})
    assert answer.status_code == 400
    assert message in answer.json()["error"]
    job = service.http.post("/v1/videos", json={"model": "magi2", "prompt": "a", **fields})
    assert job.status_code == 400 and message in job.json()["error"]["message"]
