"""Wan from a last frame, a video, a control video, a mask, reference pictures and a clip's end."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import (
    DiffusionPipeline,
    FlowMatchEulerDiscreteScheduler,
    WanVideoToVideoPipeline,
)
from PIL import Image
from safetensors.torch import save_file

from models import demo
from models.errors import Refused
from models.families.wan.presets import NEGATIVE_PROMPT, recommended
from models.inputs import Inputs, Media
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions, Lora
from models.local import LocalPipeline
from models.memory.plan import STAGES
from models.spec import Spec
from models.spec.tasks import Condition
from tests.models.families.video_inputs import (
    assert_bf16_is_close,
    assert_matches_on_ranks,
    assert_resumes,
    video,
)
from tests.models.families.video_parity import family_of
from tests.models.loading.replacing import replacements
from tests.models.parity import (
    TOLERANCE,
    assert_matches,
    load,
    picture,
    relative_error,
    run_stock,
    shared,
    shared_stock,
)
from tests.tiny import original_names
from tests.tiny.lora import factors, merged_by_hand, wan_lora
from tests.tiny.wan import save_wan
from training.clips import Scene, draw
from training.judge import read_clip

FIRST, LAST = Media("image", [picture()]), Media("last_image", [picture(31, 45)])
CONTROL = Media("control_video", video(9))
REFERENCES = [Media("reference_images", [picture(*size)]) for size in ((50, 38), (90, 17))]
MASKS = [frame.convert("L") for frame in video(9, seed=1)]
# The form, the task, its inputs, and what else the request changes.
CASES = {
    "flf2v": ("2.1-flf2v", "flf2v", [FIRST, LAST], {}),
    "flf2v-a14b": ("2.2-i2v-a14b", "flf2v", [FIRST, LAST], {}),
    "v2v": ("2.1-t2v", "v2v", [Media("video", video(9))], {"steps": 5, "strength": 0.7}),
    "v2v-a14b": ("2.2-t2v-a14b", "v2v", [Media("video", video(9))], {"steps": 8, "strength": 0.9}),
    "v2v-ti2v": ("2.2-ti2v", "v2v", [Media("video", video(9, 96, 32))], {"strength": 0.8}),
    "v2v-vace": ("2.1-vace", "v2v", [Media("video", video(9))], {"strength": 1.0}),
    "control": ("2.1-vace", "control", [CONTROL], {"strength": 0.6}),
    "masks": ("2.2-vace-a14b", "control", [CONTROL, Media("mask", MASKS), *REFERENCES], {"strength": 1.0}),
    "one-mask": ("2.1-vace", "control", [CONTROL, Media("mask", [picture().convert("L")])], {}),
    "references": ("2.1-vace", "control", REFERENCES[:1], {}),
    "vace-t2v": ("2.1-vace", "t2v", [], {}),
    "vace-i2v": ("2.1-vace", "i2v", [FIRST], {}),
    "vace-flf2v": ("2.1-vace", "flf2v", [FIRST, LAST], {}),
    "extend": ("2.1-vace", "extend", [Media("overlap", video(9))], {"num_frames": 17}),
}
PATHS = ["flf2v", "v2v-a14b", "masks"]  # one for each way in which inputs reach the model


@pytest.fixture(scope="module")
def case(saved):
    """A case's checkpoint, its request, and its inputs as `generate` takes them."""

    def build(name, **more):
        form, task, media, changes = CASES[name]
        cell = 32 if form == "2.2-ti2v" else 16
        spec = Spec("a red circle moving left", 3 * cell, cell, 9, 16, 3, task, "blue square", 4.0)
        second = 2.5 if "a14b" in form else None
        spec = replace(spec, guidance_scale_2=second, noise_seed=7, step_dump=True, **changes | more)
        return saved(save_wan, form), spec, [Inputs(*media)] if media else []

    return build


def stock(folder, spec, inputs):
    given = inputs[0] if inputs else Inputs()
    pipeline = shared_stock(DiffusionPipeline, folder)
    if spec.task == "v2v":
        return redrawn(pipeline, spec, given.frames("video"))
    names = "negative_prompt", "num_frames", "guidance_scale", "guidance_scale_2"
    arguments = {name: getattr(spec, name) for name in names}
    if "vace_layers" in pipeline.transformer.config:
        arguments |= vace_arguments(pipeline, spec, given)
    else:
        arguments |= {role: given.picture(role) for role in ("image", "last_image")}
    steps, output = run_stock(pipeline, spec, **arguments)
    return steps, output.frames


def vace_arguments(pipeline, spec, given):
    if spec.task == "t2v":
        return {"conditioning_scale": 0.0}
    if spec.task == "control":
        masks = given.frames("mask")
        return {
            "video": given.frames("control_video") or None,
            "mask": (masks * spec.num_frames)[: spec.num_frames] or None,
            "reference_images": given.frames("reference_images") or None,
            "conditioning_scale": spec.strength or 1.0,
        }
    # Floats, because the authors' grey lies between two 8-bit levels.
    frames = torch.full((1, spec.num_frames, 3, spec.height, spec.width), 0.5)
    mask = torch.ones_like(frames)
    places = dict(enumerate(given.frames("image") + given.frames("overlap")))
    for index, frame in (places | {-1: given.picture("last_image")}).items():
        if frame is not None:
            frames[:, index] = pipeline.video_processor.preprocess(frame, spec.height, spec.width) / 2 + 0.5
            mask[:, index] = 0
    return {"video": frames, "mask": mask}


def redrawn(pipeline, spec, frames, scheduler=None):
    if pipeline.transformer_2 is not None or "vace_layers" in pipeline.transformer.config:
        return redrawn_by_hand(pipeline, spec, frames)
    parts = {name: getattr(pipeline, name) for name in ("tokenizer", "text_encoder", "vae", "transformer")}
    redraw = WanVideoToVideoPipeline(**parts, scheduler=scheduler or pipeline.scheduler)
    redraw.vae_scale_factor_spatial = pipeline.vae.config.scale_factor_spatial  # it overlooks TI2V's patches
    names = "negative_prompt", "guidance_scale", "strength"
    steps, output = run_stock(redraw, spec, video=frames, **{name: getattr(spec, name) for name in names})
    return steps, output.frames


@torch.no_grad()
def redrawn_by_hand(pipeline, spec, frames):
    """The loop, for what the stock pipeline cannot hold: two experts, or VACE with nothing to follow."""
    vae, scheduler, processor = pipeline.vae, pipeline.scheduler, pipeline.video_processor
    mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    source = (vae.encode(processor.preprocess_video(frames)).latent_dist.mode() - mean) / std
    texts = pipeline.encode_prompt(spec.prompt, spec.negative_prompt, max_sequence_length=512)
    scheduler.set_timesteps(spec.steps)
    timesteps = scheduler.timesteps[-int(spec.steps * spec.strength) :]
    noise = torch.randn(source.shape, generator=torch.Generator().manual_seed(spec.noise_seed))
    latents, steps, control, used = scheduler.add_noise(source, noise, timesteps[:1]), [], {}, set()
    if "vace_layers" in pipeline.transformer.config:
        blank = torch.zeros(1, pipeline.transformer.config.vace_in_channels, *source.shape[2:])
        control = {"control_hidden_states": blank, "control_hidden_states_scale": torch.zeros(2)}
    for timestep in timesteps:
        expert, scale = pipeline.transformer, spec.guidance_scale
        if timestep < 1000 * (pipeline.config.boundary_ratio or 0):
            expert, scale = pipeline.transformer_2, spec.guidance_scale_2
        used.add(expert)
        cond, uncond = (expert(latents, timestep[None], text, **control).sample for text in texts)
        latents = scheduler.step(uncond + scale * (cond - uncond), timestep, latents).prev_sample
        steps.append(latents)
    assert used == {pipeline.transformer, pipeline.transformer_2} - {None}
    return steps, processor.postprocess_video(vae.decode(latents * std + mean).sample)


@pytest.mark.parametrize("name", CASES)
def test_one_rank_and_two_match_stock(case, ranks, name):
    folder, spec, inputs = case(name)
    assert spec.task in family_of(folder).card.tasks
    assert_matches_on_ranks(stock(folder, spec, inputs), ranks, folder, spec, inputs)


def test_v2v_with_a_scheduler_that_has_no_add_noise(case):
    folder, spec, inputs = case("v2v", scheduler="FlowMatchEulerDiscreteScheduler")
    euler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    want = redrawn(shared_stock(DiffusionPipeline, folder), spec, inputs[0].frames("video"), euler)
    assert_matches(shared(folder).generate([spec], inputs), *want)


@pytest.mark.parametrize("name", PATHS)
def test_an_interrupted_run_equals_an_undisturbed_one(case, name, tmp_path):
    assert_resumes(*case(name, acceleration="fast"), tmp_path)


@pytest.mark.parametrize("name", PATHS)
def test_bf16_on_a_gpu_with_offload(gpu, case, name):
    assert_bf16_is_close(*case(name, steps=2), offload="sequential")


@pytest.mark.parametrize("name", ["flf2v", "masks"])
def test_a_batched_item_equals_its_solo_run(case, name):
    folder, spec, (inputs,) = case(name, steps=1)
    flipped = (replace(media, frames=[frame.rotate(180) for frame in media.frames]) for media in inputs)
    specs, both = [spec, spec.item(1)], [inputs, Inputs(*flipped)]
    together, alone = shared(folder).generate(specs, both), shared(folder).generate(specs[1:], both[1:])
    assert relative_error(together.steps[-1][1:], alone.steps[-1]) < TOLERANCE


@pytest.mark.parametrize("name", ["flf2v", "masks"])
def test_warming_up_runs_every_block_and_memory_is_estimated(case, name):
    folder, spec, _ = case(name)
    engine, ran = load(folder).denoiser, set()
    modules = [part for model in engine.loader.modules.values() for part in model.modules()]
    blocks = {part for part in modules if type(part).__name__.endswith("TransformerBlock")}
    for block in blocks:
        block.register_forward_hook(lambda block, *_: ran.add(block))
    with engine.running():
        engine.stage.warm_up(replace(spec, task=engine.card.tasks[0]))
    assert ran == blocks
    assert all(engine.family.memory(stage, LoadOptions()).peak(spec) > 0 for stage in STAGES)


@pytest.mark.parametrize("name", ["flf2v", "control"])
def test_a_single_file_in_the_authors_names(case, name, tmp_path):
    def names(state):
        own = {
            r"(vace_blocks\.\d)\.proj_in": r"\1.before_proj",
            r"(vace_blocks\.\d)\.proj_out": r"\1.after_proj",
        }
        own["condition_embedder.image_embedder.pos_embed"] = "img_emb.emb_pos"
        return original_names.wan(original_names.renamed(state, own))

    folder, spec, inputs = case(name, steps=1)
    files, reference = replacements(folder, tmp_path, {"transformer": "bfloat16"}, names)
    got, want = (p.generate([spec], inputs) for p in (load(folder, components=files), load(reference)))
    assert relative_error(got.steps[-1], want.steps[-1]) < TOLERANCE


def test_a_lora_reaches_the_main_blocks_and_the_control_blocks(case, tmp_path):
    folder, spec, inputs = case("control", steps=1)
    (tensors, deltas), (up, down) = wan_lora(1), factors(48, (48,), 5)
    layer = "diffusion_model.vace_blocks.1.after_proj"
    tensors |= {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}
    deltas["vace_blocks.1.proj_out.weight"] = up @ down
    save_file(tensors, tmp_path / "ink.safetensors")
    ours = load(folder, loras={"ink": Lora(str(tmp_path / "ink.safetensors"))})
    got = ours.generate([replace(spec, lora={"ink": 1.0})], inputs)
    want = load(merged_by_hand(folder, tmp_path / "merged", transformer=deltas)).generate([spec], inputs)
    assert relative_error(got.steps[-1], want.steps[-1]) < TOLERANCE


def test_a_video_is_encoded_in_tiles_where_a_picture_would_fit(case):
    folder, spec, inputs = case("v2v", steps=2)
    ours, theirs = load(folder), DiffusionPipeline.from_pretrained(folder)
    ours.vae.tiling.budget = SimpleNamespace(
        needs_tiling=lambda spec, *_: spec.num_frames > 1, for_encoding=lambda spec: None
    )
    for vae in (ours.vae.loader.modules["vae"], theirs.vae):
        vae.enable_tiling(32, 32, 24, 24)
    assert not ours.vae.tiling.for_picture(Inputs(FIRST).described_in(spec))
    output = ours.generate([spec], inputs)
    assert output.trace.effective["vae_encode_tiling"]
    assert_matches(output, *redrawn(theirs, spec, inputs[0].frames("video")))


def test_references_of_any_shape_and_more_of_them_than_frames(case):
    folder, spec, _ = case("references", num_frames=1, steps=1)
    references = (Media("reference_images", [picture(*size)]) for size in ((1, 1), (900, 3), (2, 700)))
    assert shared(folder).generate([spec], [Inputs(*references)]).frames.shape == (1, 1, 16, 48, 3)


@pytest.mark.parametrize(
    ("name", "changes", "param", "message"),
    [
        ("v2v", {"strength": 0.19}, "strength", "leaves none of the 5 steps"),
        ("flf2v", {"num_frames": 1}, "num_frames", "5 or more"),
        ("extend", {"num_frames": 9}, "num_frames", "begins with 9 frames"),
        ("control", {"conditions": (Condition("mask"),)}, "mask", "control_video"),
        ("control", {"conditions": (CONTROL.condition, Condition("mask", frames=5))}, "mask", "9 frames"),
    ],
)
def test_review_refuses_what_cannot_be_applied(case, name, changes, param, message):
    folder, spec, inputs = case(name)
    family = family_of(folder)
    assert family.review(inputs[0].described_in(spec)) == []
    with pytest.raises(Refused, match=message) as refusal:
        family.review(replace(spec, **changes))
    assert refusal.value.param == param


def test_a_last_frame_is_offered_only_where_the_model_reads_it(saved):
    tasks = [family_of(saved(save_wan, form)).card.tasks for form in ("2.1-i2v", "2.1-flf2v", "2.2-ti2v")]
    assert tasks == [("i2v",), ("flf2v",), ("t2v", "i2v", "v2v")]


def test_the_defaults_are_the_authors():
    flf2v = recommended("flf2v", False, {"num_layers": 40}, 16.0)
    vace = recommended("vace", False, {"num_layers": 30}, 3.0)
    assert (flf2v["width"], flf2v["steps"], vace["steps"], vace["flow_shift"]) == (1280, 50, 50, 16)
    assert flf2v["negative_prompt"].startswith("镜头切换")
    assert vace["negative_prompt"] == NEGATIVE_PROMPT


def test_the_demo_recolours_a_clip_and_keeps_its_course():
    pipeline = LocalPipeline(demo.open_family(Checkpoint.open(str(demo.FOLDER)), {}), LoadOptions(threads=1))
    source = [Image.fromarray(frame) for frame in draw(Scene("red", "circle", "left", "black"))]
    spec = pipeline.vae.card.default_spec("a blue circle moving left", task="v2v", negative_prompt="")
    reading = read_clip(pipeline.generate([spec], [Inputs(Media("video", source))]).frames[0])
    assert (reading.colour, reading.shape, reading.direction) == ("blue", "circle", "left")
