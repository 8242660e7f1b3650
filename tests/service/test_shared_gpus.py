"""A service that is short of GPU memory, on real Ray with the stand-in device in its stages."""

import re
from pathlib import Path

import pytest

from deployments.planning.hardware import Node
from deployments.planning.service_plan import plan_service
from models.errors import SetupError
from reelserve.config import settings_of
from tests.service.jobs.helpers import ROOT, completed, job_when, stunt_config, submit
from tests.service.support import make_clip, running

SIZE = {"width": 128, "height": 128}  # large enough that the decode, not the text encoder, fills a GPU
CLIP = {**SIZE, "num_frames": 17, "steps": 3, "seed": 3}
MODEL = {"vae_parallel": 2, "dtype": "fp32", "compile": False, "defaults": {"steps": 2, **SIZE}}


def smallest_gpu_without_tiles(config):
    """In GiB. On it a decode leaves no room for a denoising step."""
    low, high = 0, 8
    for _ in range(20):
        middle = (low + high) / 2
        try:
            [(model, _)], _ = plan_service(settings_of(config), [Node("a", 2, middle)])
            enough = not model.stages["vae_decoder"].allowance().choice.tiled
        except SetupError:
            enough = False
        low, high = (low, middle) if enough else (middle, high)
    return high


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    config = stunt_config(folder, model=MODEL)
    gib = smallest_gpu_without_tiles(config)
    config["applications"][0]["args"]["models"][0]["family"] = "tests.service.standin_family:open_family"
    env = {
        "PYTHONPATH": f"{ROOT}:{Path(__file__).with_name('standin_driver')}",
        "STANDIN_GIB": f"0.1,{gib},{gib}",
        "CUDA_VISIBLE_DEVICES": "1,2",  # so the first GPU, which would fit nothing, must not count
        "GAVE_WAY": str(folder / "gave_way"),
    }
    with running(config, env, num_gpus=2) as started:
        started.gave_way = folder / "gave_way"
        yield started


def test_the_decoders_are_spread_and_auto_says_what_it_chose(service):
    logs = "".join(path.read_text() for path in service.folder.glob("session_latest/logs/worker-*.err"))
    assert sorted(re.findall(r"VaeDecoder is on GPU (\d)", logs)) == ["1", "2"]
    [model] = service.http.get("/health").json()["models"]
    chosen = re.search(r"offload: (model|sequential) for Denoiser", model["reason"])[1]
    effective = make_clip(service)["effective"]
    assert (effective["device"], effective["offload"], effective["vae_tiling"]) == ("cuda", chosen, False)


def test_a_decode_gets_its_turn_in_the_middle_of_the_next_denoise_and_changes_nothing(service):
    expected = make_clip(service, "a red circle calmly", **CLIP)["video_sha256"]
    first, second = (submit(service, "a red circle slowstep", **CLIP) for _ in range(2))
    endless = submit(service, "a red circle slowstep", **CLIP | {"steps": 1000})
    assert [completed(service, job)["video_sha256"] for job in (first, second)] == [expected] * 2
    assert job_when(service, endless, lambda now: now["step"])["status"] == "in_progress"
    assert service.gave_way.read_text()
    service.http.delete(f"/v1/videos/{endless['id']}")
    assert make_clip(service, "a red circle calmly", **CLIP)["video_sha256"] == expected


@pytest.mark.parametrize("route", ["/v1/clips", "/v1/videos"])
def test_a_request_that_cannot_fit_is_a_400(service, route):
    answer = service.http.post(route, json={"prompt": "a red circle", "width": 512, "height": 512})
    assert answer.status_code == 400
    assert re.search(r"512x512 with 17 frames needs .* ask for a smaller size", answer.text)
