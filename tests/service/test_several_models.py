"""One service with a parallel video model, one with sound and an image model, on made-up GPUs."""

import base64
import io
from pathlib import Path

import diffusers
import numpy as np
import openai
import pytest
import safetensors.torch
from PIL import Image

from models.spec import Spec
from reelserve.launch import serve_config
from tests.media import frames_of, track_seconds
from tests.models.parity import TOLERANCE, relative_error, run_stock
from tests.service.nodes import cluster_of
from tests.service.support import make_clip, running
from tests.tiny.flux import save_flux
from tests.tiny.lora import save_lora
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.wan import save_wan

WAN = {"width": 48, "height": 16, "num_frames": 9, "steps": 4, "negative_prompt": "blue", "fps": 12.5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    save_wan("2.2-t2v-a14b", root / "wan")
    save_ltx2("2.0", root / "ltx2")
    save_flux("schnell", root / "flux")
    save_lora(root / "wan", root / "lora", 1, transformer=["to_q", "to_v"])
    return root


@pytest.fixture(scope="module")
def nodes():
    with cluster_of({"num_gpus": 2}, {"num_gpus": 2}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def service(folder, nodes):
    wan = {
        "cfg_parallel": 2,
        "sequence_parallel": 2,
        "vae_parallel": 2,
        "cache_negative": True,
        "defaults": WAN,
    }
    models = [
        {"source": str(folder / "wan"), "loras": {"style": {"source": str(folder / "lora")}}, **wan},
        {"source": str(folder / "ltx2"), "name": "org/sound", "offload": "model"},
        {
            "source": str(folder / "flux"),
            "family": "tests.service.own_family:open_family",
            "options": {"side": 16},
        },
    ]
    args = {"models": [model | {"threads": 1} for model in models], "vlm": None, "answer": "b64", "keep": 2}
    args |= {"data_dir": str(folder / "data"), "step_dump_dir": str(folder / "dumps")}
    config = serve_config(args, [{"name": "Vlm", "autoscaling_config": {"min_replicas": 0}}])
    with running(config | {"proxy_location": "HeadOnly"}, nodes.env, address=nodes.address) as started:
        yield started


def test_every_rank_has_its_own_gpu_and_a_sequence_group_one_node(service, nodes):
    wan = nodes.evaluate("serve.get_deployment_handle('Denoiser-wan', 'reelserve').sites.remote().result()")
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
    assert [effective[f"{kind}_parallel"] for kind in ("cfg", "sequence", "vae")] == [2, 2, 2]
    assert (effective["fps"], effective["lora"]) == (12.5, lora)
    assert clip["cache"] == ([] if lora else ["fixed_negative_embedding"])
    assert "video_path" not in clip
    assert frames_of(base64.b64decode(clip["video_b64"])).shape == (9, 16, 48, 3)


def test_strips_join_in_the_right_order(service, folder):
    answer = service.http.post(
        "/v1/images/generations", json={"prompt": "red", "seed": 1, "guidance_scale": 1}
    )
    got = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.json()["data"][0]["b64_json"]))))
    stock = diffusers.WanPipeline.from_pretrained(folder / "wan")
    _, want = run_stock(stock, Spec("red", 48, 16, 1, 16, 4, noise_seed=1), num_frames=1, guidance_scale=1)
    assert np.abs(got - want.frames[0, 0] * 255).max() < 0.6


def test_sound_is_as_long_as_the_picture(service):
    fields = {"model": "org/sound", "width": 32, "height": 32, "num_frames": 25, "fps": 12.5, "steps": 2}
    clip = make_clip(service, **fields)
    seconds = track_seconds(base64.b64decode(clip["video_b64"]))
    assert seconds == pytest.approx({"video": 2, "audio": 2}, abs=0.002)
    assert clip["stage_ms"]["audio_decode"] > 0
    assert (clip["effective"]["audio"], clip["effective"]["offload"]) == (True, "none")  # it ran on the CPU
    assert list(track_seconds(base64.b64decode(make_clip(service, audio=False, **fields)["video_b64"]))) == [
        "video"
    ]


def test_an_image_model_of_the_users_own_family_beside_the_video_models(service, folder):
    client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused")
    assert [(m.id, m.family) for m in client.models.list()] == [
        ("wan", "wan"),
        ("org/sound", "ltx2"),
        ("flux", "own"),
    ]
    answer = client.images.generate(model="flux", prompt="a red circle", n=2, extra_body={"seed": 1})
    got = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[1].b64_json))))
    stock = diffusers.FluxPipeline.from_pretrained(folder / "flux")
    length = answer.effective.get("options", {}).get("max_sequence_length", 512)
    spec = Spec("a red circle", 16, 16, 1, 1, 4, noise_seed=2)
    _, want = run_stock(stock, spec, guidance_scale=0, max_sequence_length=length)
    assert np.abs(got - want.images[0] * 255).max() < 0.6


def test_old_clips_make_room_but_dump_copies_stay(service, folder):
    clips = [make_clip(service, seed=seed, steps=1, step_dump=True) for seed in range(3)]
    assert [service.http.get(clip["video_url"]).status_code for clip in clips] == [404, 200, 200]
    assert len(list(Path(folder, "data/clips").iterdir())) == 4
    assert (folder / f"dumps/{clips[0]['video_sha256']}.safetensors").exists()
