"""Tiny models on two nodes with made-up GPUs: Wan on four ranks and MAGI-2 on two, with two VAEs each.

Wan has a ring and tensor parallelism, and MAGI-2 has Ulysses. jobs/ has `cfg_parallel` and `shard_weights`.
"""

import base64
import hashlib
import io
import os
import signal

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from models.spec import Spec
from reelserve.launch import serve_config
from tests.http import test_vlm_lifecycle as vlm_lifecycle
from tests.http.calls import completed, make_clip, submit, until
from tests.media import frames_of, open_mp4, png
from tests.models.parity import TOLERANCE, relative_error, run_stock
from tests.service.jobs.helpers import EVERY_STEP_S, STUNTS_ENV, holding, notes, stored_steps
from tests.service.nodes import cluster_of
from tests.service.support import running
from tests.tiny.lora import save_lora, wan_lora
from tests.tiny.magi2 import save_magi2
from tests.tiny.wan import save_wan

WAN = {"width": 48, "height": 16, "num_frames": 9, "steps": 4, "negative_prompt": "blue", "fps": 12.5}
WAN["flow_shift"] = 3  # the checkpoint's, which the stock pipeline uses
MAGI2 = "org/sound"  # a slash, which a deployment's name cannot have


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    save_wan("2.2-t2v-a14b", root / "wan")
    save_lora(root / "wan", root / "lora", 1, transformer=["to_q", "to_v"])
    return root


@pytest.fixture(scope="module")
def nodes():
    with cluster_of({"num_gpus": 2}, {"num_gpus": 2}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def service(folder, nodes, tmp_path_factory):
    wan = {
        "source": str(folder / "wan"),
        "loras": {"style": {"source": str(folder / "lora")}},
        "lora_dir": str(folder / "loras"),
        "family": "tests.service.jobs.stunts:open_any_wan",
        "options": {"folder": str(folder)},
        "ring_parallel": 2,
        "tensor_parallel": 2,
        "cache_negative": True,
        "offload": "model",
        "defaults": WAN,
    }
    magi2 = {
        "source": str(save_magi2(tmp_path_factory.mktemp("magi2"), seconds=10)),
        "name": MAGI2,
        "gpus": {"text_encoder": 0, "denoiser": 0, "vae_decoder": 0},
        "deterministic": True,
        "sequence_parallel": 2,
    }
    both = {"vae_parallel": 2, "threads": 1}
    vlms = [{"source": str(folder / name), "threads": 1, "gpus": 0} for name in ("unused", "tiny")]
    args = {"models": [wan | both, magi2 | both], "vlm": vlms, "answer": "b64"}
    args |= {"data_dir": str(folder / "data"), "step_dump_dir": str(folder / "dumps")}
    args["checkpoint_every_s"] = EVERY_STEP_S
    config = serve_config(args) | {"proxy_location": "HeadOnly"}
    with running(config, nodes.env | STUNTS_ENV, address=nodes.address) as started:
        started.notes = folder
        yield started


def wan_ranks(nodes):
    return nodes.evaluate("serve.get_deployment_handle('Denoiser-wan', 'reelserve').sites.remote().result()")


def test_every_rank_has_its_own_gpu_and_a_tensor_group_one_node(service, nodes):
    wan = wan_ranks(nodes)
    assert len({(site["node"], site["gpu"]) for site in wan if site["gpu"] is not None}) == 4
    assert wan[0]["node"] == wan[1]["node"] != wan[2]["node"] == wan[3]["node"]


@pytest.mark.parametrize("lora", [{"style": 0.8}, {}])
def test_four_ranks_and_two_decoders_equal_stock(service, folder, lora):
    clip = make_clip(service, seed=4, guidance_scale=5, lora=lora, step_dump=True)
    stock = diffusers.WanPipeline.from_pretrained(folder / "wan")
    if lora:
        stock.load_lora_weights(folder / "lora", adapter_name="style")
        stock.set_adapters("style", 0.8)
    spec = Spec("a red circle moving left", 48, 16, 9, 16, 4, noise_seed=4)
    steps, _ = run_stock(stock, spec, num_frames=9, guidance_scale=5, negative_prompt="blue")
    dump = safetensors.torch.load_file(folder / f"dumps/{clip['video_sha256']}.safetensors")
    assert relative_error(dump["step_003"], steps[-1]) < TOLERANCE
    effective = clip["effective"]
    assert [effective[f"{kind}_parallel"] for kind in ("ring", "tensor", "vae")] == [2, 2, 2]
    assert (effective["fps"], effective["lora"]) == (12.5, lora)
    assert clip["cache"] == ([] if lora else ["fixed_negative_embedding"])
    assert "video_path" not in clip
    assert frames_of(base64.b64decode(clip["video_b64"])).shape == (9, 16, 48, 3)


def test_a_file_in_lora_dir_reaches_every_rank_and_a_bad_one_harms_none(service, folder, nodes):
    before, file = wan_ranks(nodes), folder / "loras/dropped.safetensors"
    file.parent.mkdir()
    safetensors.torch.save_file(wan_lora(0)[0] | {"blocks.9.diff_m": torch.ones(1, 6, 48)}, file)
    answer = service.http.post("/v1/clips", json={"prompt": "a", "lora": {"dropped": 0.8}})
    assert (answer.status_code, "blocks.9.diff_m" in answer.text) == (400, True)

    file.write_bytes((folder / "lora/pytorch_lora_weights.safetensors").read_bytes())
    dropped, configured = (make_clip(service, seed=4, lora={name: 0.8}) for name in ("dropped", "style"))
    assert dropped["video_sha256"] == configured["video_sha256"]
    assert dropped["effective"]["lora_sha256"] == {"dropped": hashlib.sha256(file.read_bytes()).hexdigest()}
    assert wan_ranks(nodes) == before


def test_a_dead_rank_of_a_ring_of_tensor_groups_is_replaced_and_the_job_resumes(service, nodes):
    expected = completed(service, submit(service, **WAN))["video_sha256"]
    before = [site["pid"] for site in wan_ranks(nodes)]
    with holding(service, "step-2"):
        job = submit(service, **WAN)
        until(lambda: set(notes(service, "step-2")) == set(before) and stored_steps(service, job) == [2])
        os.kill(before[3], signal.SIGKILL)
    job = completed(service, job)
    assert job["video_sha256"] == expected
    wanted = {"ring_parallel": 2, "tensor_parallel": 2, "shard_weights": False, "resumed_from_step": 2}
    assert job["effective"].items() >= wanted.items()
    after = wan_ranks(nodes)
    assert len({site["pid"] for site in after}.difference(before)) == 4
    assert after[0]["node"] == after[1]["node"] != after[2]["node"] == after[3]["node"]


def test_a_stage_that_fell_back_to_the_cpu_does_not_claim_to_offload(service):
    """No driver knows the made-up GPUs. tests/http/test_offload.py has offload at work."""
    effective = make_clip(service, steps=1)["effective"]
    assert (effective["device"], effective["offload"]) == ("cpu", "none")


def test_strips_join_in_the_right_order(service, folder):
    answer = service.http.post(
        "/v1/images/generations", json={"prompt": "red", "seed": 1, "guidance_scale": 1}
    )
    got = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.json()["data"][0]["b64_json"]))))
    stock = diffusers.WanPipeline.from_pretrained(folder / "wan")
    _, want = run_stock(stock, Spec("red", 48, 16, 1, 16, 4, noise_seed=1), num_frames=1, guidance_scale=1)
    assert np.abs(got - want.frames[0, 0] * 255).max() < 0.6


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({}, (96, 64)),
        ({"image": png(50, 40), "resolution": "272p", "output_width": 80, "output_height": 40}, (80, 40)),
    ],
    ids=["text", "picture"],
)
def test_a_clip_has_both_tracks_of_equal_length(service, fields, size):
    answer = make_clip(service, model=MAGI2, **fields)
    with open_mp4(base64.b64decode(answer["video_b64"])) as file:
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
    first, other, again = (
        make_clip(service, model=MAGI2, seed=seed, resolution="272p") for seed in (1, 2, 1)
    )
    assert first["effective"]["deterministic"] is True
    assert first["video_sha256"] == again["video_sha256"] != other["video_sha256"]


test_a_failed_load_is_reported_and_tried_again = vlm_lifecycle.test_a_failed_load_is_reported_and_tried_again
