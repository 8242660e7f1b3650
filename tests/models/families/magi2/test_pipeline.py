"""The three stages together, and the text encoder, which the reference data does not cover."""

import hashlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer, Qwen3_5TextModel

from models.errors import Refused
from models.families.magi2.captions import render_caption, with_image_reference
from models.families.magi2.decode_windows import windows
from models.families.magi2.picture_encoder import letterbox
from models.families.protocol import Prompt
from models.spec import Spec
from models.tensors import pack_all
from models.wire import Frames, Latents
from tests.models.families.magi2.on_ranks import GUIDANCE, error
from tests.models.parity import load, picture

SPEC = Spec(
    "a kite", 64, 32, 13, 12.5, 2, negative_prompt="", noise_seed=3, audio=True, step_dump=True, **GUIDANCE
)


@pytest.fixture(scope="module")
def pipeline(tiny):
    return load(tiny)


def encode(pipeline, text, task="t2v", negative=False):
    with torch.no_grad():
        return pipeline.text.stage.encode([Prompt(text, negative, task)])[0]


def test_features_are_the_third_hidden_state_from_the_end(pipeline, tiny):
    text = "a kitereference_layer:The first frame refers to <Figure 1>"
    ids = AutoTokenizer.from_pretrained(tiny / "text_encoder")(text, return_tensors="pt").input_ids
    with torch.no_grad():
        want = Qwen3_5TextModel.from_pretrained(tiny / "text_encoder")(ids, output_hidden_states=True)
    got = encode(pipeline, "a kite", "i2v").tensors
    assert error(got["text"], want.hidden_states[-3][0]) < 1e-5
    assert error(got["figure"], want.hidden_states[-3][0, -len("<Figure 1>") :].mean(0, keepdim=True)) < 1e-5
    assert len(encode(pipeline, "a kite", "i2v", negative=True).tensors["text"]) == len("a kite")


def test_ideographs_are_tokenised_one_at_a_time(pipeline, tiny):
    assert len(AutoTokenizer.from_pretrained(tiny / "text_encoder")("中文").input_ids) == 1
    assert len(encode(pipeline, "中文").tensors["text"]) == 1 + len("文".encode())


def test_a_long_prompt_is_cut_and_its_figure_token_is_zero(pipeline):
    encoding = encode(pipeline, "a" * 100, "i2v")
    assert encoding.cut == (len(with_image_reference("a" * 100)), 96)
    assert len(encoding.tensors["text"]) == 96
    assert torch.equal(encoding.tensors["figure"], torch.zeros(1, 80))


@pytest.mark.parametrize("depth", [500, 20_000])
def test_deeply_nested_json_is_plain_text(depth):
    prompt = '{"global_layer": ' + "[" * depth + "1" + "]" * depth + "}"
    assert render_caption(with_image_reference(prompt)).startswith(prompt)


def test_half_a_surrogate_pair_in_a_caption_is_replaced():
    assert render_caption(json.dumps({"global_layer": {"context": "a\ud800"}})) == "context: a?"


def test_a_sliver_of_a_picture_is_refused_and_a_dot_is_not():
    assert letterbox(Image.new("RGB", (1, 1)), 448).shape == (1, 3, 1, 448, 448)
    assert letterbox(Image.new("RGB", (100, 1400)), 448).shape == (1, 3, 1, 448, 32)
    with pytest.raises(Refused, match="100x1401, too narrow"):
        letterbox(Image.new("RGB", (100, 1401)), 448)


def test_released_windows():
    cut = windows(32, {"first_chunk_size": 7, "step_size": 7})
    assert [window.frames.stop - window.frames.start for window in cut] == [25, 28, 28, 28, 16]
    assert cut[-1].latents == [27, 28, 29, 30, 31, 31, 31, 31]


def test_noise_is_video_then_sound_and_a_batch_equals_its_items(pipeline):
    specs = [replace(SPEC, task="i2v"), replace(SPEC, task="i2v", prompt="rain", noise_seed=4)]
    pictures = [picture(), picture(30, 40)]
    both, second = pipeline.generate(specs, pictures), pipeline.generate(specs[1:], pictures[1:])
    generator = torch.Generator().manual_seed(3)
    draws = [torch.randn(shape, generator=generator) for shape in ((1, 48, 4, 2, 4), (1, 26, 64))]
    assert (
        both.report.noise_sha256[0]
        == hashlib.sha256(b"".join(d.numpy().tobytes() for d in draws)).hexdigest()
    )
    assert (both.frames.shape, both.sound.shape) == ((2, 13, 32, 64, 3), (2, 2, 13 * 44_100 * 2 // 25))
    assert error(both.steps[-1][1:], second.steps[-1]) < 1e-5


def test_pixels_are_truncated_and_parts_join_to_the_whole(pipeline):
    video = torch.randn(1, 48, 4, 2, 4, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        whole = torch.cat(list(pipeline.vae.stage.decode(None, {"video": video})), dim=2)
    spec, latents = replace(SPEC, audio=False), Latents(pack_all({"video": video}), [])
    parts = [chunk for part in range(2) for chunk in pipeline.vae.decode([spec], latents, part, 2)]
    assert len(parts) == 2 and all(isinstance(part, Frames) for part in parts)
    want = ((whole / 2 + 0.5).clamp(0, 1) * 255).floor().permute(0, 2, 3, 4, 1).numpy()
    assert np.array_equal(np.concatenate([part.pixels for part in parts], axis=1), want)


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offload_changes_nothing_and_leaves_the_large_weights_mapped(gpu, tiny, offload):
    offloaded = load(tiny, device="cuda", offload=offload)
    got, want = offloaded.generate([SPEC]), load(tiny, device="cuda").generate([SPEC])
    assert torch.equal(got.steps[-1], want.steps[-1])
    assert got.trace.effective["offload_bytes_per_step"] > 0
    weight = offloaded.denoiser.stage.transformer.layers[0].mhc_phi_fused_attn
    assert not weight.is_pinned()
    if sys.platform == "linux":
        regions = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        [backing] = [
            region[-1]
            for region in regions
            if weight.data_ptr() in range(*(int(address, 16) for address in region[0].split("-")))
        ]
        assert Path(backing).parent == (tiny / "preview").resolve()


def test_layers_are_streamed_in_turn_and_dropped_after_an_error(gpu, tiny):
    pipeline, on_device = load(tiny, device="cuda", offload="sequential"), []
    layers = pipeline.denoiser.stage.transformer.layers

    def layers_on_device():
        return [i for i, layer in enumerate(layers) if any(weight.is_cuda for weight in layer.parameters())]

    for layer in layers:
        layer.mlp.register_forward_pre_hook(lambda *_: on_device.append(layers_on_device()))
    pipeline.generate([replace(SPEC, steps=1)])
    assert on_device == [[0], [1], [2], [3]] * (len(on_device) // 4) != []
    layers[1].mlp.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pipeline.generate([SPEC])
    assert layers_on_device() == []


def test_the_video_decoder_takes_vae_dtype(tiny):
    half = load(tiny, vae_dtype="bf16")
    assert {p.dtype for p in half.vae.loader.modules["video_decoder"].parameters()} == {torch.bfloat16}
    assert half.generate([SPEC]).trace.effective["vae_dtype"] == "bf16"


def test_deterministic_reaches_every_stage_and_repeats_to_the_bit(tiny):
    strict = load(tiny, dtype="bf16", deterministic=True)
    assert all(e.loader.effective["deterministic"] for e in (strict.text, strict.denoiser, strict.vae))
    first, _, again = (strict.generate([spec]) for spec in (SPEC, SPEC.item(1), SPEC))
    assert first.trace.effective["deterministic"] is True
    assert np.array_equal(first.frames, again.frames) and np.array_equal(first.sound, again.sound)
