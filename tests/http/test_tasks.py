"""A client that knows only what `/v1/models` says can run every task of every family."""

import pytest

from tests.http.calls import completed, download, post_job
from tests.http.server import serving
from tests.http.test_extensions import ramp
from tests.media import encoded, frames_of, inline, video_file
from tests.models.parity import picture
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.flux import save_flux
from tests.tiny.ltx import save_ltx, save_ltx_upsampler
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

IMAGE = {"width": 64, "height": 64}
CLIP = IMAGE | {"num_frames": 17, "fps": 8}
PORTRAIT, VIDEO = inline(encoded(picture(70, 90))), inline(video_file(ramp(17, 64, 64)))
INPUTS = {
    "image": PORTRAIT,
    "last_image": PORTRAIT,
    "mask": PORTRAIT,
    "keyframes": [{"image": PORTRAIT, "frame": 8, "strength": 0.5}],
    "reference_images": [PORTRAIT],
    "video": VIDEO,
    "control_video": VIDEO,
}


def served(folder, source, defaults, **keys):
    model = {"name": "tiny", "source": str(source), "defaults": defaults, "threads": 1, **keys}
    return serving({"models": [model], "vlm": None, "data_dir": str(folder / "data")})


def tasks_of(service):
    """The fields of a request that sends all that the task takes, for each task that has inputs."""
    [listed] = service.http.get("/v1/models").json()["data"]
    roles = {task: each["needs"] + each["takes"] for task, each in listed["inputs"].items()}
    return {task: {role: INPUTS[role] for role in names} for task, names in roles.items() if names}


def assert_makes_clips(service, wanted):
    tasks = tasks_of(service)
    assert set(tasks) == wanted
    for task, fields in tasks.items():
        if task == "extend":
            job = post_job(
                service, "/v1/videos/extensions", seconds=2.5, output_format="webm", steps=4, **fields
            )
        else:
            job = post_job(
                service, "/v1/videos", task=task, fit="crop", output_format="webm", steps=4, **fields
            )
        assert frames_of(download(service, job)).shape == (37 if task == "extend" else 17, 64, 64, 3), task
        assert completed(service, job)["effective"]["task"] == task


@pytest.mark.parametrize(
    ("save", "form", "wanted"),
    [
        (save_wan, "2.1-t2v", {"v2v"}),
        (save_wan, "2.1-flf2v", {"flf2v"}),
        (save_wan, "2.1-vace", {"i2v", "flf2v", "v2v", "control", "extend"}),
        (save_cogvideox, "5b", {"v2v"}),
        (save_cogvideox, "1.5-i2v", {"i2v", "extend"}),
    ],
)
def test_a_video_models_tasks(tmp_path, save, form, wanted):
    with served(tmp_path, save(form, tmp_path / "model"), CLIP) as service:
        assert_makes_clips(service, wanted)


def test_every_task_in_two_stages(tmp_path):
    options = {"latent_upsampler": str(save_ltx_upsampler("spatial", tmp_path / "upsampler"))}
    source = save_ltx("0.9.5", tmp_path / "model")
    with served(tmp_path, source, CLIP | {"two_stage": True}, options=options) as service:
        assert_makes_clips(service, {"i2v", "keyframes", "v2v", "extend"})


@pytest.mark.parametrize(
    ("save", "form", "wanted"),
    [
        (save_sd, "sdxl", {"i2i", "inpaint"}),
        (save_flux, "dev", {"i2i", "inpaint"}),
        (save_flux, "fill", {"inpaint"}),
        (save_flux, "kontext", {"edit"}),
    ],
)
def test_an_image_models_tasks(tmp_path, save, form, wanted):
    options = {"auto_resize": False} if form == "kontext" else {}  # or each picture becomes a megapixel
    with served(tmp_path, save(form, tmp_path / "model"), IMAGE, options=options) as service:
        tasks = tasks_of(service)
        assert set(tasks) == wanted
        for task, fields in tasks.items():
            answer = post_job(service, "/v1/images/edits", n=2, steps=4, **fields)
            assert (answer["effective"]["task"], answer["size"]) == (task, "70x90")
            assert len({each["sha256"] for each in answer["data"]}) == 2
