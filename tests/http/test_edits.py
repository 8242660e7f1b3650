"""Pictures and videos as inputs: the edit routes through the official client, `fit`, and refusals."""

import base64
import io

import diffusers
import numpy as np
import openai
import pytest
import safetensors.torch
from PIL import Image

from models.spec import Spec
from tests.http.calls import SMALL, completed, download, make_clip, post_job, refusal, submit
from tests.http.examples import run_examples
from tests.http.server import serving
from tests.http.test_extensions import ramp
from tests.manual import ROOT
from tests.media import encoded, frames_of, inline, png, sound_of, track_seconds, video_file
from tests.models.parity import TOLERANCE, picture, relative_error, run_stock
from tests.tiny.flux import save_flux
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan
from training.judge import read_clip

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
PICTURE = encoded(picture(48, 32))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("edits")
    save_sd("sd1", root / "sd")
    save_flux("klein-base", root / "klein")
    save_ltx2("2.0", root / "ltx2")
    save_wan("2.2-i2v-a14b", root / "wan")
    return root


@pytest.fixture(scope="module")
def service(folder):
    """The names are those of the manual's example."""
    small = {"steps": 2, "width": 64, "height": 32}
    models = [
        {"source": "demo"},
        {"source": str(folder / "sd"), "defaults": small},
        {"source": str(folder / "klein"), "defaults": small},
        {"source": str(folder / "ltx2"), "defaults": small | {"num_frames": 25, "fps": 8}},
        {"source": str(folder / "wan"), "defaults": small | {"num_frames": 9, "fps": 4}},
    ]
    args = {"models": [model | {"threads": 1} for model in models], "vlm": None}
    with serving(args | {"data_dir": str(folder / "data")}) as service:
        yield service


def pixels(answer):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json))))


def test_the_manuals_five_step_job(service, tmp_path):
    run_examples(ROOT / "docs/editing.md", service, tmp_path)
    assert (tmp_path / "boat.webm").read_bytes()[:4] == b"\x1a\x45\xdf\xa3"
    assert len(frames_of((tmp_path / "boat.webm").read_bytes())) == 9 + 8


def test_a_masks_transparent_part_is_repainted_as_stock_repaints_white(service, folder):
    white = np.zeros((32, 48), np.uint8)
    white[8:24, :24] = 255
    with_alpha = picture(48, 32).convert("RGBA")
    with_alpha.putalpha(Image.fromarray(255 - white))
    stock = diffusers.StableDiffusionInpaintPipeline.from_pretrained(folder / "sd")
    spec = Spec("a red circle", 48, 32, 1, 1, 4, noise_seed=3)
    arguments = {"image": picture(48, 32), "mask_image": Image.fromarray(white), "strength": 0.75}
    _, want = run_stock(stock, spec, guidance_scale=4, **arguments)
    for mask in (with_alpha, Image.fromarray(white)):
        answer = service.openai.images.edit(
            prompt=spec.prompt,
            image=("a.png", PICTURE),
            mask=("mask.png", encoded(mask)),
            extra_body={"seed": 3, "steps": 4, "strength": 0.75, "guidance_scale": 4},
        )
        assert np.abs(pixels(answer) - want.images[0] * 255).max() < 0.6
    wanted = {"model": "sd", "task": "inpaint", "strength": 0.75}
    assert {name: answer.effective[name] for name in wanted} == wanted and answer.warnings == []


def test_an_edit_has_its_pictures_size_even_off_the_grid(service):
    answer = service.openai.images.edit(prompt="red", image=("a.jpg", encoded(picture(45, 37), "JPEG")), n=2)
    assert (pixels(answer).shape, len(answer.data), answer.effective["task"]) == ((37, 45, 3), 2, "i2i")


def test_a_photo_far_above_the_models_size_is_generated_at_its_default_area(service):
    answer = service.openai.images.edit(prompt="red", image=("a.png", base64.b64decode(png(1200, 2400))))
    assert (answer.size, answer.effective["generated_size"]) == ("1200x2400", "32x64")
    assert "too large for sd" in answer.warnings[0]


def test_several_pictures_go_to_the_first_model_that_takes_them(service):
    files = [("a.png", encoded(picture(96, 64))), ("b.png", encoded(picture(64, 64)))]
    both, one = (
        service.openai.images.edit(prompt="red", image=files[:n], model=name, extra_body={"seed": 1})
        for n, name in ((2, None), (1, "klein"))
    )
    assert (both.effective["model"], both.effective["task"], both.size) == ("klein", "edit", "96x64")
    assert [each["role"] for each in both.effective["inputs"]] == ["reference_images"] * 2
    assert both.data[0].sha256 != one.data[0].sha256


def test_edit_and_remix_follow_their_source(service):
    videos = service.openai.videos
    first = completed(service, submit(service, num_frames=21, fps=12))
    remix = videos.poll(videos.remix(first["id"], prompt="a blue square", extra_body={"seed": 5}).id)
    assert (remix.remixed_from_video_id, remix.size, remix.seconds) == (first["id"], "32x32", "1.75")
    assert (remix.effective["task"], remix.effective["fps"]) == ("v2v", 12)
    upload, same = ("a.mp4", download(service, first)), {"seed": 5, "num_frames": 21}
    for video, named in [
        (upload, {}),
        *((openai.omit, {"video": v}) for v in ({"id": first["id"]}, first["id"])),
    ]:
        edit = videos.poll(videos.edit(prompt="a blue square", video=video, extra_body=same | named).id)
        assert edit.video_sha256 == remix.video_sha256
    cut = videos.edit(prompt="red", video=upload, extra_body={"steps": 2})
    assert "21 frames at 12 fps, and only the first 17" in cut.warnings[-1]
    at_own_rate = videos.remix(first["id"], prompt="red", extra_body={"steps": 2, "fps": 12})
    assert at_own_rate.seconds == "1.75"


@pytest.mark.parametrize("side", [32, 34, 320], ids=["on the grid", "off it", "too large"])
def test_an_edit_has_its_sources_size_whatever_output_size_is_configured(start_stunts, side):
    service = start_stunts(model={"defaults": {"output_width": 128, "output_height": 64}})
    job = post_job(service, "/v1/videos/edits", video=inline(video_file(ramp(5, side, side))))
    assert frames_of(download(service, job)).shape == (5, side, side, 3)


def test_half_an_output_size_is_refused_rather_than_replaced_by_the_sources(demo):
    large = inline(video_file(ramp(5, 320, 240)))
    assert "send both" in refusal(demo, "/v1/videos/edits", video=large, output_height=64)


@pytest.mark.parametrize(("strength", "direction"), [(0.25, "left"), (1, "up")])
def test_a_low_strength_keeps_the_videos_motion_and_a_high_one_follows_the_prompt(
    service, strength, direction
):
    source = completed(service, post_job(service, "/v1/videos", "a red circle moving left", steps=8))
    job = post_job(
        service, f"/v1/videos/{source['id']}/remix", "a blue circle moving up", steps=8, strength=strength
    )
    reading = read_clip(frames_of(download(service, job)))
    assert (reading.colour, reading.direction) == ("blue", direction)


def test_a_videos_frames_are_taken_from_its_start_at_the_requests_rate(service):
    fast, slow = video_file(ramp(20), fps=16), video_file(ramp(20)[:10:2], fps=8)
    clips = [make_clip(service, **SMALL, fps=8, video=inline(video)) for video in (fast, slow)]
    assert clips[0]["video_sha256"] == clips[1]["video_sha256"]


def test_keyframes_reach_the_model_with_their_frames_and_strengths(service):
    def latents(**keyframe):
        fields = {"keyframes": [{"image": inline(PICTURE), "frame": 8} | keyframe], "last_image": png(64, 32)}
        clip = make_clip(service, model="ltx2", seed=1, step_dump=True, **fields)
        assert [each["frame"] for each in clip["effective"]["inputs"]][-1] == 24
        return safetensors.torch.load(service.http.get(f"/v1/clips/{clip['id']}/steps").content)["step_001"]

    plain = latents()
    assert relative_error(latents(strength=1), plain) == 0
    assert all(
        relative_error(latents(**other), plain) > TOLERANCE for other in ({"frame": 16}, {"strength": 0.5})
    )


def test_a_model_with_sound_continues_from_several_frames_and_adds_its_sound(service):
    source = video_file(ramp(16, 64), tone_hz=440)
    job = completed(
        service, post_job(service, "/v1/videos/extensions", model="ltx2", video=inline(source), seconds=3)
    )
    data = download(service, job)
    sound, rate = sound_of(data)
    assert job["effective"]["overlap_frames"] > 1 and job["effective"]["generations"] == 2
    assert track_seconds(data) == pytest.approx({"video": 5, "audio": 5}, abs=0.01)
    assert np.abs(np.fft.rfft(sound[: 2 * rate])).argmax() == 2 * 440
    assert sound[round(4.2 * rate) : round(4.8 * rate)].std() > 1e-4


@pytest.mark.parametrize(
    ("fit", "size", "row"),
    [
        (None, (64, 64), "GGG"),
        ("crop", (64, 64), "GGG"),
        ("pad", (64, 64), ".G."),
        ("match", (32, 128), "GGG"),
    ],
)
def test_fit_decides_what_the_first_frame_shows(service, fit, size, row):
    portrait = Image.new("RGB", (50, 200), (220, 40, 40))
    portrait.paste((40, 200, 40), (0, 60, 50, 140))
    clip = make_clip(service, image=inline(encoded(portrait)), fit=fit, num_frames=5, steps=1)
    first = frames_of(service.http.get(clip["video_url"]).content)[0].astype(int)

    def seen(x, y):
        red, green, _ = first[round(y * (size[1] - 1)), round(x * (size[0] - 1))]
        return "." if red + green < 100 else "G" if green > red else "R"

    assert first.shape[1::-1] == size and "".join(seen(x, 0.5) for x in (0.1, 0.5, 0.9)) == row
    assert seen(0.5, 0.1) == ("G" if fit == "crop" else "R")
    assert any("50x200 and is stretched to 64x64" in text for text in clip["warnings"]) == (fit is None)


@pytest.mark.parametrize(("width", "warns"), [(104, False), (106, True)])
def test_the_warning_starts_at_five_percent(service, width, warns):
    sent = {"prompt": "red", "image": png(width, 100)}
    assert bool(service.http.post("/v1/videos/validate", json=sent).json()["warnings"]) == warns


def test_models_list_their_tasks_and_inputs(service):
    listed = {model["id"]: model for model in service.http.get("/v1/models").json()["data"]}
    assert listed["demo"]["tasks"] == list(listed["demo"]["inputs"]) == ["t2v", "i2v", "v2v", "extend"]
    assert listed["sd"]["inputs"]["inpaint"]["needs"] == ["image", "mask"]
    assert listed["klein"]["inputs"]["edit"]["takes"] == ["image", "reference_images"]


KEYFRAME = {"image": png(8, 8), "frame": 8}


@pytest.mark.parametrize(
    ("route", "fields", "said"),
    [
        (
            "clips",
            {"image": png(8, 8), "mask": png(8, 8)},
            "demo cannot use mask; omit it. Its tasks are: t2v",
        ),
        ("videos", {"last_image": png(8, 8)}, "demo cannot use last_image"),
        ("videos", {"image": png(8, 8), "video": png(8, 8)}, "cannot use video and image together"),
        ("videos", {"strength": 0.5}, "demo has strength only in v2v"),
        ("videos", {"fit": "crop"}, "fit needs a picture"),
        ("videos", {"fit": "match", "width": 32, "image": png(8, 8)}, "match chooses the size"),
        ("videos", {"two_stage": True}, "demo has no two_stage"),
        ("videos", {"task": "extend"}, "/v1/videos/extensions"),
        ("videos", {"video": png(8, 8)}, "video: the file is not a video"),
        (
            "videos",
            {"video": inline(video_file(ramp(3))), "num_frames": 5},
            "3 frames at 8 fps, and the request needs 5",
        ),
        ("videos", {"video": inline(video_file(ramp(5))), "strength": 0.01}, "strength"),
        ("videos", {"model": "ltx2", "keyframes": [KEYFRAME, KEYFRAME]}, "frame 8 already has a picture"),
        (
            "videos",
            {"model": "ltx2", "keyframes": [KEYFRAME | {"frame": 25}]},
            "past the clip's last, which is 24",
        ),
        ("videos", {"model": "ltx2", "audio": True, "output_format": "gif"}, "gif holds no sound"),
        ("videos/extensions", {"model": "sd", "video": png(8, 8), "seconds": 1}, "takes no first frame"),
        ("videos/edits", {}, "video is required"),
        ("images/edits", {}, "image is required"),
        ("images/edits", {"model": "demo", "image": png(8, 8)}, "cannot edit it"),
        ("images/edits", {"model": "sd", "image": [png(8, 8)] * 2}, "sd cannot use reference_images"),
        ("images/edits", {"model": "klein", "image": [png(64, 64)] * 16}, "at most"),
        ("images/generations", {"model": "sd", "mask": png(8, 8)}, "sd needs image beside mask"),
        ("images/generations", {"crf": 3}, "output_compression"),
    ],
)
def test_an_input_that_would_not_be_used_is_refused(service, route, fields, said):
    assert said in refusal(service, f"/v1/{route}", **fields)
