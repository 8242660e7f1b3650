"""`/v1/videos/extensions`: the source, and then as many generations as `seconds` takes."""

import io
import re
import tracemalloc

import numpy as np
import openai
import pytest
from PIL import Image

from tests.http.calls import completed, download, post_job, refusal, submit, until
from tests.http.test_resume import restarted, snapshot
from tests.media import frames_of, inline, psnr_db, sound_of, track_seconds, video_file
from tests.service.jobs.helpers import EVERY_STEP_S, holding, notes, stored_steps
from training.judge import read_clip

EXTEND = "/v1/videos/extensions"
pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")


def ramp(count, width=32, height=32):
    """Each frame is a grey of its own, so a repeated or missing one shows."""
    levels = (np.arange(count) * 10 + 20) % 250
    return np.broadcast_to(levels[:, None, None, None], (count, height, width, 3)).astype(np.uint8)


def centres(frames):
    contrast = np.linalg.norm(frames - np.median(frames.reshape(-1, 3), axis=0), axis=-1)
    return np.array([np.argwhere(frame > 80).mean(0) for frame in contrast])


@pytest.mark.parametrize(
    ("colour", "direction", "step"),
    [("red", "left", (0, -2)), ("blue", "down", (2, 0)), ("green", "right", (0, 2))],
)
def test_a_shape_keeps_its_colour_and_course_across_the_seam(demo, colour, direction, step):
    prompt, videos = f"a {colour} circle moving {direction}", demo.openai.videos
    first = videos.poll(videos.create(prompt=prompt, extra_body={"num_frames": 9, "seed": 1}).id)
    by_id = {"video": {"id": first.id}, "seed": 2}  # the client's own `video` fails on an id
    longer = videos.poll(videos.extend(prompt=prompt, seconds="1", video=openai.omit, extra_body=by_id).id)
    source, frames = (frames_of(videos.download_content(job.id).content) for job in (first, longer))
    assert (len(frames), longer.seconds, longer.size) == (17, "2.125", "64x64")
    assert psnr_db(frames[:9], source) > 38
    for part in (frames, frames[9:]):
        assert (read_clip(part).colour, read_clip(part).direction) == (colour, direction)
    # A repeated frame would move by 0 pixels, and a dropped one by 4.
    assert np.abs(np.diff(centres(frames), axis=0)[8] - step).max() < 1.5


def test_it_keeps_an_uploads_frames_rate_size_and_sound(demo):
    source, videos = ramp(12, 50, 38), demo.openai.videos
    upload = "phone.mov", video_file(source, fps=12, tone_hz=440)
    job = videos.poll(videos.extend(prompt="red", seconds="1", video=upload, extra_body={"steps": 1}).id)
    data = videos.download_content(job.id).content
    frames, (sound, rate) = frames_of(data), sound_of(data)
    assert frames.shape == (24, 38, 50, 3) and np.abs(frames[:12] - source.astype(int)).max() <= 3
    assert track_seconds(data) == pytest.approx({"video": 2, "audio": 2}, abs=0.01)
    assert (
        np.abs(np.fft.rfft(sound[:rate])).argmax() == 440 and np.abs(sound[round(1.2 * rate) :]).max() < 0.01
    )
    wanted = {"task": "extend", "frames": 24, "source_frames": 12, "fps": 12, "audio": True}
    assert wanted.items() <= job.effective.items()


@pytest.mark.parametrize(("audio", "tracks"), [(None, {"video", "audio"}), (False, {"video"})])
def test_audio_false_drops_the_sources_sound_too(demo, audio, tracks):
    job = post_job(demo, EXTEND, video=inline(video_file(ramp(3), tone_hz=440)), seconds=0.5, audio=audio)
    assert track_seconds(download(demo, job)).keys() == tracks
    assert completed(demo, job)["effective"]["audio"] == ("audio" in tracks)


@pytest.mark.parametrize(("height", "warned"), [(96, False), (32, True)])
def test_a_working_size_of_other_proportions_is_warned_of(demo, height, warned):
    source = inline(video_file(ramp(3, 32, 96)))
    job = post_job(demo, EXTEND, video=source, seconds=0.5, width=32, height=height)
    assert any("stretched" in text for text in completed(demo, job)["warnings"]) == warned


def test_several_generations_are_each_one_made_from_the_last_frame_before_it(demo):
    fields = {"video": inline(video_file(ramp(3))), "num_frames": 9, "crf": 1}
    one, three = (post_job(demo, EXTEND, seconds=seconds, **fields) for seconds in (1, 2.25))
    short, long = frames_of(download(demo, one)), frames_of(download(demo, three))
    assert (len(short), len(long)) == (11, 21) and psnr_db(long[:11], short) > 45
    job = completed(demo, three)
    assert (job["effective"]["generations"], job["effective"]["steps_run"], job["progress"]) == (3, 6, 100)
    assert (job["seed"], job["effective"]["seed"], len(job["stage_ms"]["denoise_steps"])) == (7, 7, 6)


def test_an_extension_of_each_format_can_be_extended_again(demo):
    job = submit(demo, fps=10, output_format="gif")
    for count, name in enumerate(("webp", "webm", "mp4"), 1):
        job = post_job(
            demo, EXTEND, video={"id": completed(demo, job)["id"]}, seconds=0.4, output_format=name
        )
        assert completed(demo, job)["effective"]["frames"] == 5 + 4 * count
    last = Image.open(io.BytesIO(download(demo, job, variant="last_frame")))
    closeness = [psnr_db(np.asarray(last), frame) for frame in frames_of(download(demo, job))]
    assert last.format == "PNG" and max(closeness) == closeness[-1] > 30


def test_memory_does_not_grow_with_the_sources_length(demo):
    def peak(count):
        frames = np.random.default_rng(0).integers(0, 256, (count, 64, 64, 3), np.uint8)
        source = post_job(demo, EXTEND, video=inline(video_file(frames, tone_hz=440)), seconds=0.5, crf=1)
        size = completed(demo, source)["video_bytes"]
        tracemalloc.start()
        try:
            completed(demo, post_job(demo, EXTEND, video={"id": source["id"]}, seconds=0.5, steps=1))
            return tracemalloc.get_traced_memory()[1], size
        finally:
            tracemalloc.stop()

    (short, _), (long, file_bytes) = peak(8), peak(600)
    assert long - short < file_bytes / 4, "less than even the compressed file"


def test_a_restart_repeats_no_finished_generation(start_stunts):
    service = start_stunts(checkpoint_every_s=EVERY_STEP_S)
    fields = {"video": inline(video_file(ramp(3))), "seconds": 1, "num_frames": 5, "steps": 4}
    with holding(service, "step-2"):
        with holding(service, "decode"):
            (service.notes / "hold-step-2").unlink()
            job = post_job(service, EXTEND, "quickstep", **fields)
            until(lambda: notes(service, "decode"))
            (service.notes / "hold-step-2").touch()
        until(lambda: notes(service, "step-2") and sorted(stored_steps(service, job)) == [2, 4])
        copy = snapshot(service, service.notes / "copy")
    with restarted(copy) as again:
        assert completed(again, job)["video_sha256"] == completed(service, job)["video_sha256"]
        assert len(notes(again, "step")) == 2


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"seconds": None}, "seconds is required"),
        ({"video": None}, "video is required"),
        ({"seconds": 3600}, "seconds must be at most 128 here"),
        ({"num_frames": 1}, "above the overlap"),
        ({"size": "64x64"}, "keeps its source's size"),
        ({"output_height": 128}, "send both output_width and output_height"),
        ({"fit": "crop"}, "fit needs"),
        ({"strength": 0.5}, "strength only in v2v"),
        ({"image": ""}, "empty|takes no image"),
        ({"task": "v2v"}, "does not extend"),
        ({"seconds": 4, "step_dump": True}, "step_dump holds one generation"),
        ({"video": inline(video_file(ramp(3))[:-200])}, "video: .*truncated"),
    ],
)
def test_refusals(demo, fields, said):
    assert re.search(
        said, refusal(demo, EXTEND, **{"video": inline(video_file(ramp(3))), "seconds": 1} | fields)
    )
