"""Weights are counted as the engines load them, from headers and from config files alone."""

import http.server
import json
import pickle
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from deployments.planning.host_memory import held_on_host
from deployments.planning.served_vlms import CPU_MODEL, GPU_MODELS
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.families import find_family
from models.families.common.images import PIXELS_PER_CALL
from models.families.magi2 import moe, text
from models.families.wan import Wan
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions, Lora, LoraDir
from models.memory import denoisers, magi2, vaes
from models.memory.stage import GIB
from models.memory.vlm import vlm_memory
from models.sampling import guidance
from models.spec import Spec
from tests.gpu.cases import CASES
from tests.models.vlm import tiny
from tests.released import CONFIGS, released
from tests.tiny.lora import save_lora

ENGINES = {"text_encoder": TextEngine, "denoiser": DenoiseEngine, "vae_decoder": VaeEngine}
BF16 = LoadOptions(dtype="bf16", threads=1)
WAN = "Wan2.1-T2V-1.3B-Diffusers"


def open_folder(folder, options=None):
    return find_family(Checkpoint.open(str(folder)), options=options)


def default_request(family):
    return Spec("a", task=family.card.tasks[0], **family.card.defaults)


def without_weights(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors*"))


def tensor_bytes(tensor):
    if hasattr(tensor, "__tensor_flatten__"):  # quantised
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def loaded_bytes(family, stage, options):
    modules = ENGINES[stage](family, options).loader.modules
    return {name: sum(map(tensor_bytes, module.parameters())) for name, module in modules.items()}


def estimated_bytes(family, stage, options):
    return {module.name: module.total for module in family.memory(stage, options).modules}


@pytest.mark.parametrize("name", ["wan-i2v", "wan-two-experts", "flux2-klein", "sd", "sdxl", "generic-whole"])
def test_weights_are_those_that_are_loaded(name, tmp_path):
    case = CASES[name]
    folder = case.save(case.form, tmp_path / "model")
    family, bare = (
        open_folder(f, case.options) for f in (folder, without_weights(folder, tmp_path / "bare"))
    )
    options = replace(BF16, dtype=family.card.dtype)
    for stage in ENGINES:
        estimated = estimated_bytes(family, stage, options)
        assert estimated_bytes(bare, stage, options) == estimated
        # Not counted: norms that stay in float32, and the larger kernels of Wan's tuned upsampling.
        assert estimated == pytest.approx(loaded_bytes(family, stage, options), rel=0.06)


def test_quantised_layers_and_loras_count(tmp_path):
    case = CASES["wan-two-experts"]
    folder = case.save(case.form, tmp_path / "model")
    family, fp32 = open_folder(folder), LoadOptions(threads=1)
    file = save_lora(folder, tmp_path / "lora", 0, transformer=["to_q", "to_v", "ffn.net.2"])
    size = sum(tensor.nbytes for tensor in load_file(file).values())
    loras = {"a": Lora(str(file), expert="both"), "b": Lora(str(file)), "c": Lora(str(file), merge=True)}
    with_loras = replace(fp32, loras=loras, lora_dir=LoraDir(str(tmp_path), 4000))
    plain, adapted = (family.memory("denoiser", options) for options in (fp32, with_loras))
    spec = replace(default_request(family), lora={"a": 1.0})
    assert adapted.peak(spec, "none") - plain.peak(spec, "none") == 2 * size + 4000
    assert adapted.peak(spec, "sequential") - plain.peak(spec, "sequential") == size + 4000
    assert held_on_host(adapted, replace(with_loras, device="cuda")) == 2 * size + 4000
    assert [family.memory(stage, with_loras).loras.total for stage in ("text_encoder", "vae_decoder")] == [
        1000,
        0,
    ]
    pytest.importorskip("torchao")
    for options in (replace(fp32, quant="int8"), replace(fp32, quant="fp8")):
        loaded = loaded_bytes(family, "denoiser", options)
        assert estimated_bytes(family, "denoiser", options) == pytest.approx(loaded, rel=0.02)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_model_is_estimated_from_its_configs_and_outlives_them(name, tmp_path):
    folder = released(name, tmp_path)
    family = open_folder(folder)
    spec, memories = default_request(family), [family.memory(stage, BF16) for stage in ENGINES]
    shutil.rmtree(folder)
    for memory in pickle.loads(pickle.dumps(memories)):
        assert 0 < memory.weights < memory.peak(spec) <= memory.peak(spec, batch=2)
        assert memory.peak(spec, "sequential") <= memory.peak(spec, "model") <= memory.peak(spec)
    _, denoiser, vae = memories
    assert 0 < denoiser.state(spec, 1, False) < denoiser.activations(spec, 1, False)
    assert (vae.can_tile, [module.in_blocks for module in vae.modules]) == (True, [0] * len(vae.modules))


def test_the_planning_process_imports_no_torch(tmp_path):
    script = (
        "import sys; from models.loading.checkpoint import Checkpoint\n"
        "from models.families import find_family\n"
        "from models.loading.options import LoadOptions\n"
        "family = find_family(Checkpoint.open(sys.argv[1]))\n"
        "print(family.memory('denoiser', LoadOptions(dtype='bf16')).weights, 'torch' in sys.modules)"
    )
    folder, root = released(WAN, tmp_path), Path(__file__).parents[3]
    printed = subprocess.check_output([sys.executable, "-c", script, folder], cwd=root, text=True)
    assert printed.split() == [str(open_folder(folder).memory("denoiser", BF16).weights), "False"]


def test_blocks_and_vae_dtype(tmp_path):
    family = open_folder(released(WAN, tmp_path))
    (transformer,), spec = family.memory("denoiser", BF16).modules, default_request(family)
    assert transformer.in_blocks == 30 * transformer.largest_block > 0.97 * transformer.total
    full, half = (family.memory("vae_decoder", replace(BF16, vae_dtype=dtype)) for dtype in (None, "bf16"))
    assert full.peak(spec) == 2 * half.peak(spec)


def test_a_stage_with_a_missing_or_unusable_config_is_unknown(tmp_path):
    folder = released(WAN, tmp_path)
    family = open_folder(folder)
    (folder / "text_encoder/config.json").unlink()
    (folder / "vae/config.json").write_text(json.dumps({"dim_mult": "wide"}))
    assert [family.memory(stage, BF16) is None for stage in ENGINES] == [True, False, True]


def test_a_plug_in_that_states_its_weights_is_believed(tmp_path):
    class Sharded(Wan):
        def weight_bytes(self, stage, sequence_parallel, dtype):
            return 8 * GIB // sequence_parallel

    folder = released(WAN, tmp_path)
    wan = open_folder(folder)
    family, spec = Sharded(wan.checkpoint, wan.card), default_request(wan)
    memory = family.memory("denoiser", BF16, 1, 4)
    assert memory.weights == 2 * GIB
    assert memory.activations(spec, 1, False) == wan.memory("denoiser", BF16, 1, 4).activations(
        spec, 1, False
    )
    (folder / "model_index.json").unlink()
    assert family.memory("denoiser", BF16).peak(spec) == 8 * GIB


def test_only_vaes_that_tile_are_said_to():
    for name in (*vaes._TILES, *vaes._TILED_AT_SAMPLE_SIZE):
        assert callable(getattr(diffusers, name).tiled_decode)


def test_constants_equal_those_in_the_modules_that_need_torch():
    assert denoisers.MAX_TOKENS_TO_BATCH_BRANCHES == guidance.MAX_TOKENS_TO_BATCH_BRANCHES
    assert vaes.STILL_PIXELS_PER_CALL == PIXELS_PER_CALL
    assert (moe.BLOCK["cuda"], text.UNUSED_LAYERS) == (magi2._EXPERT_BLOCK, magi2._UNUSED_TEXT_LAYERS)


@pytest.mark.parametrize("kind", ["qwen3_5", "smolvlm"])
def test_a_vlm_is_counted_from_headers_or_its_config(kind, tmp_path):
    folder = tmp_path / kind
    tiny.save(kind, folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="bfloat16")
    weights, working = vlm_memory(str(folder), None, "bf16", 8192)
    assert weights == sum(parameter.nbytes for parameter in model.parameters())
    assert vlm_memory(str(without_weights(folder, tmp_path / "bare")), None, "bf16", 8192) == (
        weights,
        working,
    )
    language = model.model.language_model if kind == "qwen3_5" else model.model.text_model
    cache = language(model.dummy_inputs["input_ids"][:1, :1], use_cache=True).past_key_values
    one_token = sum(
        2 * layer.keys.nbytes for layer in cache.layers if getattr(layer, "keys", None) is not None
    )
    assert one_token <= vlm_memory(str(folder), None, "bf16", 8193)[1] - working <= 2 * one_token


def test_a_hub_that_is_down_is_asked_once_and_not_at_all_for_the_auto_vlms(monkeypatch):

    asked = []

    class Down(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(503)

    with http.server.HTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        known = [
            vlm_memory(source, None, "auto", 65536) for source in (CPU_MODEL, *dict(GPU_MODELS).values())
        ]
        unknown = [vlm_memory("someone/unreachable", None, "auto", 65536) for _ in range(2)]
        server.shutdown()
    assert [round(weights / GIB, 1) for weights, _ in known] == [1.0, 8.7, 4.2]
    assert (unknown, len(asked)) == ([None, None], 1)
