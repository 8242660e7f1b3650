"""Runs the real engines at released sizes on the stand-in, with weights that have a size and no bytes.

Such a run costs time for each operator, so work that only repeats is cut short in ways that keep its count.
"""

import gc

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder
from PIL import Image
from transformers import AutoTokenizer, CLIPImageProcessor

from models import demo
from models.families.ltx import upsampler
from models.families.magi2.decode_windows import RELEASED_CHUNK_SIZES
from models.families.magi2.picture_encoder import PictureEncoder
from models.families.magi2.tensor_plan import tensor_plan
from models.families.magi2.transformer import Magi2Transformer
from models.families.magi2.turbo_vae import TurboDecoder
from models.inputs import Inputs, Media
from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.loading.per_rank import fill_per_rank
from models.memory.magi2 import RELEASED_TEXT, RELEASED_VIDEO
from models.parallel.tensor import apply_tensor_plan
from models.spec.tasks import Condition
from tests.gpu.standin import hollow, state

LONG_PROMPT = "red circle " * 3600  # fills every text encoder, as the estimates assume
BLOCK_LISTS = ("transformer_blocks", "single_transformer_blocks")


def install(monkeypatch, standin):
    standin.hollow_above = 2**16
    monkeypatch.setattr(Loader, "model", _model)
    monkeypatch.setattr(Loader, "processor", _processor)


def make_hollow(module, dtype=None, kept=(), offloaded=False):
    """`kept` names the submodules that stay in float32. Offloaded weights wait on the meta device."""
    made = {}
    for path, owner in module.named_modules():
        for key, weight in owner._parameters.items():
            if weight is not None:
                kind = torch.float32 if set(kept) & {*path.split("."), key} else dtype
                if id(weight) not in made:
                    empty = torch.empty_like(weight, dtype=kind, device="meta")
                    made[id(weight)] = (
                        weight,
                        torch.nn.Parameter(empty if offloaded else hollow(empty), False),
                    )
                owner._parameters[key] = made[id(weight)][1]
    return module if offloaded else module.to("cuda")


def _model(loader, component, dtype=None, tensor_plan=None):
    cls, config, dtype = loader._class(component), loader.checkpoint.config(component), dtype or loader.dtype
    from_diffusers = hasattr(cls, "from_config")
    with init_empty_weights(include_buffers=False):
        module = cls.from_config(config) if from_diffusers else cls(cls.config_class(**config))
    if not from_diffusers:
        module.tie_weights()
    # transformers heeds this list only in float16.
    kept = getattr(cls, "_keep_in_fp32_modules", None) if from_diffusers or dtype == torch.float16 else None
    per_rank = component.startswith("transformer") and (
        loader.mesh.shard_weights or loader.mesh.tensor.size > 1
    )
    make_hollow(module, dtype, kept or (), per_rank or loader.options.offload != "none")
    if per_rank:  # as `Loader.model` does it, with meta tensors for the files
        readers = {key: tensor.detach for key, tensor in module.state_dict().items()}
        apply_tensor_plan(module, tensor_plan or {}, loader.mesh.tensor)
        fill_per_rank(loader, component, module, readers, True)
    for owner in list(module.modules()):
        for name in (*BLOCK_LISTS, "block"):
            if isinstance(getattr(owner, name, None), torch.nn.ModuleList) and "vae" not in component:
                run_only(owner, name, 2)
    if cls.__name__ == "WanTransformer3DModel":
        # These stay in the list, since each has the text's keys and values, and offload streams its weights.
        for block in module.blocks[2:-1]:
            block.forward = lambda hidden_states, *_: hidden_states
    if component == "vae":
        # Blending writes into a tile row by row, with temporaries of one row.
        module.blend_v = module.blend_h = lambda _above, tile, _extent: tile
        replay_decoder(module.decoder)
    return loader.adopt(component, module)


def run_only(owner, name, count):
    """For blocks that leave nothing behind: the later ones keep their weights, and are not run."""
    blocks = getattr(owner, name)
    owner.__dict__[f"unused_{name}"] = list(blocks[count:])
    setattr(owner, name, blocks[:count])


def _processor(loader, component):
    if component == "scheduler":
        return loader._load(component)
    if not component.startswith("tokenizer"):
        return CLIPImageProcessor()
    is_clip = "CLIP" in loader.checkpoint.components()[component][1]
    return tokenizer(model_max_length=77 if is_clip else 4096)


def tokenizer(**settings):
    template = "{{ messages[-1].content }}"
    return AutoTokenizer.from_pretrained(demo.FOLDER / "tokenizer", chat_template=template, **settings)


def replay_decoder(decoder):
    """A pass like an earlier one allocates what that one did, at its peak and for its cache, and no more."""
    forward, seen, device = decoder.forward, {}, state.device

    def blank(size):
        return hollow(torch.empty(max(0, size), dtype=torch.uint8, device="meta"))

    def replayed(x, *args, **kwargs):
        # Wan's cache is a list that fills over the first passes. CogVideoX's passes each return a new one.
        cache = kwargs.get("feat_cache") or []
        decoder.passes = min(3, decoder.passes + 1) if any(each is not None for each in cache) else 0
        key = x.shape, decoder.passes, kwargs.get("conv_cache") is None
        if key in seen:
            like, rise, kept = seen[key]
            blank(rise)
            if cache and decoder.passes < 3:
                cache[decoder.passes] = blank(kept)
            return (hollow(like), blank(kept)) if "conv_cache" in kwargs else hollow(like)
        before, peak, device.peak = device.live, device.peak, device.live
        result = forward(x, *args, **kwargs)
        out = result[0] if isinstance(result, tuple) else result
        like = torch.empty(out.shape, dtype=out.dtype, device="meta")
        seen[key] = like, device.peak - before, device.live - before - out.untyped_storage().nbytes()
        device.peak = max(peak, device.peak)
        return result

    decoder.forward = replayed


class Counted:
    """An engine, and what it has on the device."""

    def __init__(self, standin, make_engine):
        gc.collect()
        self._standin, self._others = standin, standin.live
        self.engine = make_engine()
        gc.collect()
        self.weights = standin.live - self._others

    def peak_of(self, work):
        self._standin.reset()
        result = work(self.engine)
        return result, self._standin.peak - self._others


def denoise(engine, spec, text, pictures=None):
    for _ in range(engine.start([spec], text, pictures)):
        engine.step()
    return engine.finish()[0]


def decode(engine, spec, latents):
    for _ in engine.decode([spec], latents):
        pass


def inputs_of(spec):
    """Black pictures and videos of the sizes in `spec.conditions`, or the first frame if it has none."""
    conditions = spec.conditions or [Condition("image", 0, 1.0, spec.width, spec.height, 1)]
    return Inputs(
        *(Media(c.role, [Image.new("RGB", (c.width, c.height))] * c.frames, c.frame) for c in conditions)
    )


def encode_picture(engine, spec):
    return engine.encode([spec], [inputs_of(spec)])


def install_upsampler(monkeypatch):
    """LTX's latent upsampler and the statistics that it needs are read without `Loader.model`."""

    def load(loader, folder):
        config = folder.json("config.json")
        with torch.device("meta"):
            model = getattr(diffusers, config["_class_name"]).from_config(config)
        return make_hollow(model, loader.dtype)

    monkeypatch.setattr(upsampler, "_load", load)
    ones = torch.ones(1, 128, 1, 1, 1)
    monkeypatch.setattr(upsampler, "_latent_statistics", lambda loader: [ones.to(loader.device)] * 2)


def install_magi2(monkeypatch):
    """MAGI-2 reads its own files, so each of its loaders is replaced."""

    def transformer(loader, arch):
        with torch.device("meta"):
            model = Magi2Transformer(arch, loader.mesh.sequence, loader.dtype, loader.options.attention)
        apply_tensor_plan(model, tensor_plan(arch), loader.mesh.tensor)
        model.layers = model.layers[
            :3
        ]  # the two dense layers and one with experts; the rest keep their weights
        return make_hollow(model)

    def text_part(loader, cls, **_):
        if cls is AutoTokenizer:
            return tokenizer()
        with init_empty_weights(include_buffers=False):
            model = cls(cls.config_class(**RELEASED_TEXT))
        model.config.num_hidden_layers = (
            4  # it runs this many: three with linear attention, and one with full
        )
        return make_hollow(model, loader.dtype), {"missing_keys": []}

    def built(make, dtype=None):
        with torch.device("meta"):
            module = make()
        for part in module.modules():
            if hasattr(part, "weight_g"):
                torch.nn.utils.remove_weight_norm(part)
        return make_hollow(module, dtype)

    replacements = {
        "denoise.load_transformer": transformer,
        "text._load": text_part,
        "vae.load_video_decoder": lambda _, config, dtype: built(lambda: TurboDecoder(config), dtype),
        "vae.load_sound_decoder": lambda _: built(
            lambda: OobleckDecoder(128, 64, 2, [8, 8, 4, 4, 2], [1, 2, 4, 8, 16])
        ),
        "vae.load_picture_encoder": lambda _: built(lambda: PictureEncoder(160)),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(f"models.families.magi2.{name}", replacement)
    fixed = {
        "patch_size": 2,
        "use_unpatchify": True,
        "decoder_causal": False,
        "temporal_compression_ratio": 4,
    }
    monkeypatch.setattr(Checkpoint, "json", lambda *_: RELEASED_VIDEO | RELEASED_CHUNK_SIZES | fixed)
