import json
import shutil

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

from training import evaluate, text, transformer, vae
from training.__main__ import main
from training.attention import TrainingAttention
from training.clips import Scene, draw

FEW_STEPS = ["--vae-steps", "1", "--transformer-steps", "2"]


def weights(folder):
    return {path.parent.name: path.read_bytes() for path in folder.glob("*/*.safetensors")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    main([str(folder), *FEW_STEPS])
    return folder


def test_the_stock_pipelines_run_what_the_script_writes(trained, tmp_path, capsys):
    evaluate.main([str(trained), "--prompts", "1", "--sheet", str(tmp_path / "sheet.png")])
    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(report["frames"], report["clips"]) for report in reports] == [(17, 1), (9, 1), (1, 1), (17, 1)]
    assert (tmp_path / "sheet.png").exists()
    assert sum(path.stat().st_size for path in trained.rglob("*")) < 10e6


def test_a_resumed_run_gives_the_same_weights(trained, tmp_path):
    shutil.copytree(trained / "vae", tmp_path / "vae")
    main([str(tmp_path), *FEW_STEPS])
    assert len(weights(trained)) == 3
    assert weights(tmp_path) == weights(trained)


def test_refuses_to_resume_with_other_settings(trained):
    with pytest.raises(SystemExit, match="was trained with"):
        main([str(trained), *FEW_STEPS, "--seed", "1"])


@torch.no_grad()
def test_whole_clip_passes_match_the_stock_vae():
    torch.manual_seed(0)
    model, scene = vae.build(), Scene("red", "circle", "up", "gray")
    pixels = torch.from_numpy(draw(scene)).permute(3, 0, 1, 2)[None] / 127.5 - 1
    latents = model.encode(pixels).latent_dist.mode()
    torch.testing.assert_close(vae.encode(model, [scene]), latents, atol=1e-4, rtol=0)
    expected = patchify(model.decode(latents).sample, vae.PATCH)
    with vae.whole_clips(model):
        torch.testing.assert_close(model.decoder(latents).clamp(-1, 1), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_training_attention_matches_stock_attention_on_the_padded_prompt():
    torch.manual_seed(0)
    model, encoder = transformer.build(), text.build_encoder()
    model.proj_out.reset_parameters()
    latents, timestep, prompts = torch.randn(1, 8, 5, 8, 8), torch.tensor([700.0]), ["a red circle moving up"]
    expected = model(latents, timestep, text.embed(encoder, prompts, text.PADDED_LENGTH)).sample
    model.set_attn_processor(TrainingAttention())
    folded = model(latents, timestep, text.embed(encoder, prompts, transformer.TEXT_ROWS)).sample
    torch.testing.assert_close(folded, expected, atol=1e-4, rtol=0)
