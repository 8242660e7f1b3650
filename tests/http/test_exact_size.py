"""A `size` off the grid gives exactly that size, with nothing stretched."""

import base64
import io

import av
import numpy as np
import pytest
from PIL import Image

from tests.http.calls import PROMPT, completed


def image_of(demo, **fields):
    answer = demo.http.post("/v1/images/generations", json={"prompt": PROMPT, "seed": 1, **fields}).json()
    return answer, np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"]))))


def video_of(demo, **fields):
    sent = {"prompt": PROMPT, "seed": 1, "num_frames": 5, **fields}
    accepted = demo.http.post("/v1/videos", json=sent).json()
    job = completed(demo, accepted)
    assert accepted["size"] == job["size"]
    with av.open(io.BytesIO(demo.http.get(job["video_url"]).content)) as file:
        return job, np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(int)


@pytest.mark.parametrize(("size", "kept"), [("64x51", np.s_[6:57]), ("50x64", np.s_[:, 7:57])])
def test_an_image_is_the_middle_of_the_one_on_the_grid(demo, size, kept):
    (whole_answer, whole), (answer, cropped) = image_of(demo, size="64x64"), image_of(demo, size=size)
    assert np.array_equal(cropped, whole[kept])
    effective = answer["effective"]
    assert f"{effective['width']}x{effective['height']}" == effective["size"] == answer["size"] == size
    assert effective["generated_size"] == "64x64" and "64x64" in answer["warnings"][0]
    assert "generated_size" not in whole_answer["effective"] and whole_answer["warnings"] == []


def test_a_job_is_the_middle_of_the_one_on_the_grid(demo):
    (_, whole), (job, cropped) = video_of(demo, size="64x64"), video_of(demo, size="64x52")
    assert cropped.shape == (5, 52, 64, 3) and np.abs(cropped - whole[:, 6:58]).mean() < 1.5
    assert (job["size"], job["effective"]["generated_size"]) == ("64x52", "64x64")
    assert len(job["warnings"]) == 1


def test_an_output_size_resizes_the_cropped_frames(demo):
    _, cropped = image_of(demo, size="64x52")
    _, doubled = image_of(demo, size="64x52", output_width=128, output_height=104)
    assert np.array_equal(doubled, Image.fromarray(cropped).resize((128, 104), Image.Resampling.LANCZOS))


def test_a_first_frame_of_that_size_is_neither_stretched_nor_cut(demo):
    answer, picture = image_of(demo, size="64x50")
    _, frames = video_of(demo, size="64x50", image=answer["data"][0]["b64_json"])
    stretched = np.asarray(Image.fromarray(picture).resize((64, 64)))[7:57]
    assert np.abs(frames[0] - picture).mean() < 0.7 * np.abs(frames[0] - stretched).mean()
