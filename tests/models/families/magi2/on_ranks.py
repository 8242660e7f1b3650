"""What a rank computes for the tests. Results are named as in the reference data."""

import functools

import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import pad

from models.families.magi2.config import VIDEO_CONFIG, read_config
from models.families.magi2.denoise import Magi2Denoiser, Magi2Sampler, make_solver
from models.families.magi2.picture_encoder import letterbox
from models.families.magi2.sequence import BranchInputs
from models.families.magi2.transformer import time_features
from models.families.magi2.vae import Magi2Vae
from models.families.protocol import Batch
from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.loading.options import LoadOptions
from models.parallel import ulysses
from models.parallel.cfg import run_cfg_parallel
from models.parallel.fsdp import shard_transformers
from models.parallel.mesh import Mesh
from models.sampling.noise import Noise
from models.spec import Spec

GUIDANCE = {"guidance_scale": 5.0, "audio_guidance_scale": 7.0, "flow_shift": 7.0}


def run(ranks, layout, function, *arguments):
    return [function(Mesh(), *arguments)] if layout == (1, 1) else ranks.run(layout, function, *arguments)


def error(got, want):
    assert got.shape == want.shape
    return float((got.double() - want.double()).abs().max() / want.double().abs().max())


def loader(folder, mesh, **options):
    torch.set_num_threads(1)
    return Loader(Checkpoint.open(str(folder)), LoadOptions(attention="native", **options), mesh)


def transformer(mesh, folder, **options):
    opened = loader(folder, mesh, **options)
    model = Magi2Denoiser(opened, read_config(opened.checkpoint)).transformer
    if mesh.shard_weights:
        shard_transformers(opened)
    return model


def sample_of(data):
    image = data["image"][0] if "image" in data else None
    latents = (data[name][0] for name in ("video", "audio", "text"))
    return BranchInputs(*latents, int(data["timestep"]), image, data.get("figure"))


def velocities(mesh, folder, samples):
    model = transformer(mesh, folder)
    with torch.no_grad():
        return model(samples), sum(p.numel() * p.element_size() for p in model.parameters())


@torch.no_grad()
def forward(mesh, folder, file):
    data, model, axis = load_file(file), transformer(mesh, folder), mesh.sequence
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, args, out, name=name: seen.update({name: (args, out)}))
    (velocity,) = model([sample_of(data)])

    (tokens,), (embedded, rotation) = seen["pre_adapter"]
    width = data["packed"].shape[1]
    rows = {
        "packed": torch.cat([pad(run, (0, width - run.shape[1])) for run in tokens.features]),
        "coords": tokens.coords,
        "modality": torch.tensor(tokens.modalities).repeat_interleave(torch.tensor(tokens.counts)),
        "time_features": time_features(tokens.times),
        "rope": torch.cat(rotation, dim=1),
        "embedded": embedded,
    }
    got = {f"{name}_velocity": tensor[None] for name, tensor in velocity.items()}
    for index in sorted({key.split(".")[0].removeprefix("layer") for key in data if key.startswith("layer")}):
        ours, theirs = f"block.layers.{index}", f"layer{index}"
        (rows[f"{theirs}.attn_in"], *_), rows[f"{theirs}.attn_out"] = seen[f"{ours}.attention"]
        rows[f"{theirs}.mlp_in"] = seen[f"{ours}.mlp"][0][0]
        rows[f"{theirs}.out"] = seen[ours][1].flatten(1)
        if f"{ours}.mlp.merge_linear" in seen:
            rows[f"{theirs}.routed"] = seen[f"{ours}.mlp.merge_linear"][0][0]
            chosen, weights = seen[f"{ours}.mlp.moe_mlp.router"][1]
            chosen, order = chosen.sort()
            got[f"{theirs}.experts"] = _all_heads(axis, chosen)
            got[f"{theirs}.weights"] = _all_heads(axis, weights.gather(2, order))
    return got | {name: ulysses.gather(axis, own[None], tokens.sizes)[0] for name, own in rows.items()}


def _all_heads(axis, own):
    counts = ulysses.gather(axis, torch.tensor([[len(own)]]), [1] * axis.size)[0].tolist()
    return ulysses.gather(axis, own[None], counts)[0].transpose(0, 1)


@torch.no_grad()
def sample(mesh, folder, file):
    data = load_file(file)
    steps = len(data["timesteps"])
    batch = Batch(
        [Spec("", 0, 0, 0, 0, steps, **GUIDANCE)],
        Noise([0]),
        [{"text": data["text"][0]} | ({"figure": data["figure"]} if "figure" in data else {})],
        [{"text": data["negative_text"][0]}],
        [{"image": data["image"]}] if "image" in data else [],
    )
    sampler = Magi2Sampler(
        transformer(mesh, folder), batch, {name: data[name] for name in ("video", "audio")}
    )
    history = {}
    for step in range(steps):
        predictions = run_cfg_parallel(
            mesh.cfg, sampler.branches(step), functools.partial(sampler.predict, step)
        )
        guided = sampler.guided(predictions)
        sampler.advance(step, predictions)
        for name, latents in sampler.result().items():
            history.setdefault(f"{name}_guided", []).append(guided[name])
            history.setdefault(f"{name}_steps", []).append(latents)
    return {name: torch.stack(tensors) for name, tensors in history.items()} | schedule(mesh, steps)


def schedule(mesh, steps):
    solver = make_solver(steps, GUIDANCE["flow_shift"])
    return {"timesteps": solver.timesteps, "sigmas": solver.sigmas}


def _vae(folder, **changes):
    opened = loader(folder, Mesh())
    return Magi2Vae(opened, opened.checkpoint.json(VIDEO_CONFIG) | changes)


@torch.no_grad()
def video_part(mesh, folder, file):
    """Each rank stands for one decoder replica."""
    parts = {}
    for key, latent in load_file(file).items():
        case, _, kind = key.rpartition(".")
        if kind == "latent":
            size = int(case.removeprefix("window")) if case.startswith("window") else None
            vae = _vae(folder, first_chunk_size=size, step_size=size) if size else _vae(folder)
            frames = vae.decode_part(None, {"video": latent}, mesh.sequence.rank, mesh.sequence.size)
            parts[f"{case}.video"] = list(frames)
    return parts


@torch.no_grad()
def audio(mesh, folder, file):
    vae, got = _vae(folder), {}
    vae._sound.register_forward_hook(lambda _, __, out: got.update(waveform=out))
    got["resampled"] = vae.decode_audio(None, {"audio": load_file(file)["latent"]})[0].T
    return got


@torch.no_grad()
def image(mesh, folder, file):
    data = load_file(file)
    picture, (height, width) = Image.fromarray(data["rgb"].numpy()), data["output_hw"].tolist()
    latent = _vae(folder).encode_picture(Spec("", width, height, 0, 0, 0), picture, Noise([0]))["image"]
    return {"pixels": letterbox(picture, max(height, width)), "latent": latent}
