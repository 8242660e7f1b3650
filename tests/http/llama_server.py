"""Runs llama.cpp's real server on loopback, with a tiny vision-language model of random weights."""

import contextlib
import subprocess

import gguf
import httpx
import numpy as np

from reelserve.ports import free_port
from tests.http.calls import until

WIDTH, KEY = 32, "engine-key"
WORDS = ["Yes", "No"]
MARKS = ["<s>", "<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<global-img>"]
PLAIN = [*WORDS, "\n", "\n\n", "▁"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def _write(path, architecture, values, shapes, adjust=lambda tensors: None):
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    for key, value in values.items():
        add = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}[type(value)]
        getattr(writer, f"add_{add}")(key, value)
    tensors = {
        name: random.normal(len(shape) == 1, 0.1, shape).astype("f4") for name, shape in shapes.items()
    }
    adjust(tensors)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _language_model(path):
    tokens = ["<unk>", *MARKS, *PLAIN, *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2] + [3] * len(MARKS) + [1] * len(PLAIN) + [6] * 256  # unknown, control, normal, byte
    sizes = {
        "context_length": 2048,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": 1,
    }
    sizes |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    vocabulary = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * len(tokens)}
    vocabulary |= {"add_space_prefix": False, "bos_token_id": 1, "eos_token_id": 3}
    values = {f"llama.{key}": value for key, value in sizes.items()} | {"tokenizer.chat_template": TEMPLATE}
    values |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()  # noqa: SIM905
    shapes = {f"blk.0.{name}.weight": (WIDTH, WIDTH) for name in matrices}
    shapes |= {f"{name}_norm.weight": (WIDTH,) for name in ("blk.0.attn", "blk.0.ffn", "output")}
    shapes |= {f"{name}.weight": (len(tokens), WIDTH) for name in ("token_embd", "output")}

    def favour_words(tensors):
        """Every token's first feature is large, and only the words' logits read it."""
        tensors["token_embd.weight"][:, 0] = 3
        tensors["output.weight"][:, 0] = [token in WORDS for token in tokens]

    return _write(path, "llama", values, shapes, favour_words)


def _projector(path):
    sizes = {"embedding_length": WIDTH, "feed_forward_length": 2 * WIDTH, "block_count": 1}
    sizes |= {"projection_dim": WIDTH, "attention.head_count": 1, "attention.layer_norm_epsilon": 1e-5}
    sizes |= {"image_size": 64, "preproc_image_size": 64, "patch_size": 16, "projector.scale_factor": 2}
    sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    values = {"clip.has_vision_encoder": True, "clip.projector_type": "idefics3", "clip.use_gelu": True}
    values |= {f"clip.vision.{key}": value for key, value in sizes.items()}
    shapes = {f"v.blk.0.attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    shapes |= {f"v.blk.0.ln{number}.weight": (WIDTH,) for number in (1, 2)}
    shapes |= {"v.blk.0.ffn_up.weight": (2 * WIDTH, WIDTH), "v.blk.0.ffn_down.weight": (WIDTH, 2 * WIDTH)}
    shapes |= {"v.patch_embd.weight": (WIDTH, 3, 16, 16), "v.position_embd.weight": (16, WIDTH)}
    return _write(path, "clip", values, shapes | {"mm.model.fc.weight": (WIDTH, 4 * WIDTH)})


@contextlib.contextmanager
def llama_server(program, folder):
    """Gives its address."""
    port, log = free_port(), folder / "llama.log"
    command = [
        program,
        "-m",
        _language_model(folder / "tiny.gguf"),
        "--mmproj",
        _projector(folder / "eyes.gguf"),
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY, "--threads", "1", "--offline"]

    def ready():
        assert process.poll() is None, log.read_text()[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            until(ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
