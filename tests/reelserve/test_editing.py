"""Edits, extensions and formats through the client, the library and the command line, on the real app."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reelserve
from deployments.media.masks import mask_frames_at
from deployments.media.source_video import frames_at, probe_video
from reelserve.client import Client, ServiceError, bodies
from reelserve.client.bodies import _as_sent
from reelserve.pipeline.media import as_file
from tests.http.server import serving
from tests.tiny.sd import save_sd

PROMPT = "a red circle moving left"
ON_CPU = {"threads": 1, "gpus": {"text_encoder": 0, "denoiser": 0, "vae_decoder": 0}}
QUICK = {"seed": 3, "steps": 2}
SMALL = {"width": 32, "height": 32, **QUICK}
OPTIONS = "--seed", 3, "--steps", 2


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    save_sd("sd-turbo", folder := tmp_path_factory.mktemp("models") / "sd")
    return folder


@pytest.fixture(scope="module")
def client(tmp_path_factory, sd):
    models = [{"source": source, **ON_CPU} for source in ("demo", str(sd))]
    args = {"models": models, "vlm": None, "data_dir": str(tmp_path_factory.mktemp("data"))}
    with serving(args | {"embed_prompt": True}) as service, Client(service.url) as client:
        yield client


@pytest.fixture(scope="module")
def pipe():
    with reelserve.Pipeline("demo", embed_prompt=True, progress_bar=False, **ON_CPU) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def job(client):
    return client.wait(client.submit(PROMPT, num_frames=5, **SMALL))


@pytest.fixture
def command(cli, client):
    def command(*arguments):
        result = cli(*arguments, *OPTIONS, "--url", client.transport.url)
        assert result.code == 0, result.err
        return result

    return command


def result(client, job):
    return client.download(client.wait(job))[0]


def test_a_picture_is_repainted_alike_by_all_three(client, sd, command):
    [still] = client.images(PROMPT, model="sd", store=True, **SMALL)
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 16, 32))
    mask.save("mask.png")
    [served] = client.edit_image(still, "a square", mask=Path("mask.png"), strength=1, **QUICK)
    assert still.id and served.id is None and served.report.effective["task"] == "inpaint"
    with reelserve.Pipeline(sd, embed_prompt=True, **ON_CPU) as images:
        for source in (still, still.save("still.png"), np.array(Image.open("still.png"))):
            assert images.edit(source, "a square", mask=mask, strength=1, **QUICK).data == served.data
    made = command("edit", "still.png", "a square", "--mask", "mask.png", "--strength", 1)
    assert made.out == "a-square.png\n" and Path("a-square.png").read_bytes() == served.data
    # It has no id, so its bytes are sent.
    assert client.clip(PROMPT, image=served, num_frames=5, **SMALL).report.effective["task"] == "i2v"


def test_a_video_is_edited_alike_by_all_three(client, pipe, job, command):
    remix = client.remix(job, "a blue square", key="remix", strength=1, **QUICK)
    assert client.remix(job.id, "a blue square", key="remix", strength=1, **QUICK).id == remix.id
    assert remix.remixed_from_video_id == job.id
    served, [source] = result(client, remix), client.download(job)
    for video in (source, source.save("source.mp4"), remix.inputs["video"]):
        again = client.edit_video(video, "a blue square", strength=1, **QUICK)
        assert result(client, again).data == served.data != source.data
    for video in (pipe.generate(PROMPT, num_frames=5, **SMALL), "source.mp4"):
        assert pipe.edit(video, "a blue square", strength=1, **QUICK).data == served.data
    command("edit", "source.mp4", "a blue square", "--strength", 1, "-o", "edited.mp4")
    assert Path("edited.mp4").read_bytes() == served.data


def test_a_video_is_extended_alike_by_all_three(client, pipe, job, command):
    fields = {"num_frames": 9, "output_format": "webm", "crf": 30, **QUICK}
    longer = client.wait(client.extend(job, PROMPT, 1.5, **fields))
    [served], last = client.download(longer), client.last_frame(longer)
    assert (longer.format, served.format, served.report.effective["frames"]) == ("webm", "webm", 17)

    source, steps = client.download(job)[0].save("source.mp4"), []
    ours = pipe.extend(source, PROMPT, seconds=1.5, on_step=lambda *step: steps.append(step), **fields)
    total = 2 * ours.report.effective["generations"]
    assert total > 2 and steps == [(done + 1, total) for done in range(total)]
    assert ours.data == served.data and len(ours.frames) == 12
    assert ours.last_frame().data == last.data and ours.last_frame().frames.shape == (1, 32, 32, 3)

    options = "--seconds", 1.5, "--frames", 9, "--crf", 30, "--save-last-frame", "new/last.png"
    command("extend", source, PROMPT, "-o", "longer.webm", *options)
    assert Path("longer.webm").read_bytes() == served.data and Path("new/last.png").read_bytes() == last.data


@pytest.mark.parametrize(("name", "tag"), [("webm", "video"), ("gif", "img"), ("webp", "img")])
def test_every_clip_format_is_the_services(client, pipe, command, name, tag):
    served = client.clip(PROMPT, output_format=name, num_frames=5, **SMALL)
    ours = pipe.generate(PROMPT, output_format=name, num_frames=5, **SMALL)
    assert ours.data == served.data and probe_video(ours.data).frame_count > 1
    assert ours._repr_html_().startswith(f"<{tag}") and f"/{name};base64," in ours._repr_html_()
    assert Image.open(io.BytesIO(ours.last_frame().data)).size == (32, 32)
    command("generate", PROMPT, "-o", f"a.{name}", "--frames", 5, "--size", "32x32")
    assert Path(f"a.{name}").read_bytes() == served.data


def test_a_table_takes_a_video_and_makes_its_row_again_when_that_changes(client, job, command):
    Path("sheets").mkdir()
    source = client.download(job)[0].save("sheets/in.mp4")
    Path("sheets/t.csv").write_text("prompt,video,strength,format\na,in.mp4,1,webp\nb,,,webp\n")
    arguments = "generate", "--prompts", "sheets/t.csv", "--size", "32x32", "--json"
    still, clip = (json.loads(line)["path"] for line in command(*arguments).out.splitlines())
    assert (Image.open(still).is_animated, Image.open(clip).is_animated) == (False, True)
    client.clip("a green square", num_frames=5, **SMALL).save(source)
    again = command(*arguments)
    assert "1 of 2 rows are already done" in again.err and again.json["path"] != clip


def test_an_output_names_its_own_clip_of_a_job(client):
    pair = client.wait(client.submit(PROMPT, n=2, num_frames=5, **SMALL))
    second = client.download(pair)[1]
    edit = client.edit_video(second, PROMPT, **QUICK)
    assert client.transport.http.get(f"/v1/videos/{edit.id}/content?variant=input").content == second.data
    assert client.last_frame(pair, 1).data == second.last_frame().data
    client.wait(edit)


def test_files_too_large_for_base64_go_as_a_form_that_means_the_same(client, job, monkeypatch):
    picture = client.last_frame(job).data
    fields = {"image": picture, "negative_prompt": "", "num_frames": 5, "lora": {}, **SMALL}
    as_json = client.wait(client.submit("12", key="form", **fields))
    monkeypatch.setattr(bodies, "MAX_BASE64_BYTES", 10)
    assert "files" in bodies.request_body(fields)
    assert client.submit("12", key="form", **fields).id == as_json.id  # another request would get a 409
    keyframes = [{"image": picture, "frame": 1, "strength": 0.5}, {"image": job, "frame": 2}]
    for name, entries in (("keyframes", keyframes), ("reference_images", [picture, job])):
        with pytest.raises(ServiceError, match=f"demo cannot use {name}|{name}: that result is a video"):
            client.validate(PROMPT, **{name: entries})
    monkeypatch.setattr(bodies, "MAX_UPLOAD_BYTES", len(picture) + 1)
    with pytest.raises(ValueError, match="files together are over the limit"):
        client.submit(PROMPT, image=picture, last_image=picture)


def test_bare_frames_arrive_unchanged(pipe):
    frames = np.random.default_rng(0).integers(0, 256, (5, 31, 33, 3), np.uint8)
    frames[2] = frames[1]
    for given, fps in ((frames, 8), ([*map(Image.fromarray, frames)], 29.97)):
        assert np.array_equal(list(frames_at(as_file("video", given, fps), fps, 64)), frames)
    see_through = np.concatenate([frames, frames[..., :1]], axis=-1)
    assert np.array_equal(list(mask_frames_at(as_file("mask", see_through, 8), 8, 64)), 255 - frames[..., 0])
    effective = pipe.edit(frames, PROMPT, fps=12, **SMALL).report.effective
    assert (effective["task"], effective["frames"], effective["fps"]) == ("v2v", 5, 12)


def test_the_library_refuses_what_it_cannot_use(pipe):
    clip, picture = pipe.generate(PROMPT, num_frames=5, **SMALL), Image.new("RGB", (32, 32))
    calls = {
        r"image: .* pass its last_frame\(\)": lambda: pipe.generate(PROMPT, image=clip),
        "has no last frame": lambda: clip.last_frame().last_frame(),
        "cannot edit it": lambda: pipe.edit(picture, PROMPT),
        "omit video": lambda: pipe.edit(clip, PROMPT, video=clip),
        "does not suit the source": lambda: pipe.extend(clip, PROMPT, 1, output_format="png"),
        "cannot use keyframes": lambda: pipe.generate(PROMPT, keyframes=[{"image": picture, "frame": 1}]),
        "frame": lambda: pipe.generate(PROMPT, keyframes=[{"image": picture}]),
        "must be uint8": lambda: pipe.edit(np.zeros((5, 32, 32, 3)), PROMPT),
        "one size": lambda: pipe.edit([picture, picture.resize((8, 8))], PROMPT),
        "no frames": lambda: pipe.extend([], PROMPT, 1),
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_the_client_never_reads_text_as_a_path(tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(b"private")
    assert _as_sent("image", str(secret)) == str(secret) and _as_sent("image", secret) == b"private"
