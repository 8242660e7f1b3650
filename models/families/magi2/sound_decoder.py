"""Decodes MAGI-2's audio latents to a waveform, with the decoder of Stable Audio Open's autoencoder."""

import re

import torch
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder

from models.errors import SetupError
from models.families.magi2.config import AUDIO_CONFIG, AUDIO_WEIGHTS, SAMPLE_RATE
from models.families.magi2.weights import assign_weights, read_prefixed
from models.loading.checkpoint import Checkpoint


def load_sound_decoder(checkpoint: Checkpoint) -> torch.nn.Module:
    whole, where = checkpoint.json(AUDIO_CONFIG), f"{AUDIO_CONFIG} in {checkpoint.source}"
    try:
        config = whole["model"]["pretransform"]["config"]["decoder"]["config"]
        widths, strides = (
            (config["channels"], config["latent_dim"], config["out_channels"]),
            config["strides"],
        )
        with torch.device("meta"):
            decoder = OobleckDecoder(*widths, strides[::-1], config["c_mults"])
    except KeyError as error:
        raise SetupError(f"{where} lacks the key {error}") from None
    # A config without `final_tanh` means true.
    if not config.get("use_snake") or config.get("final_tanh", True) or config.get("use_nearest_upsample"):
        raise SetupError(f"{where} must have use_snake true, and final_tanh and use_nearest_upsample false")
    if whole.get("sample_rate") != SAMPLE_RATE:
        raise SetupError(f"{where} must have sample_rate {SAMPLE_RATE}, not {whole.get('sample_rate')}")
    names = _names(len(strides))
    state = {
        re.sub(r".*(?=\.)", lambda old: names.get(old[0], old[0]), name, count=1): (
            tensor.reshape(1, -1, 1) if name.endswith((".alpha", ".beta")) else tensor
        )
        for name, tensor in read_prefixed(checkpoint, AUDIO_WEIGHTS, "pretransform.model.decoder.").items()
    }
    assign_weights(
        decoder, state, f"{AUDIO_WEIGHTS} in {checkpoint.source} (in diffusers' names)", torch.float32
    )
    for module in decoder.modules():
        if hasattr(module, "weight_g"):  # fold weight norm in, or every call would compute it again
            torch.nn.utils.remove_weight_norm(module)
    return decoder


def resample(wave: torch.Tensor) -> torch.Tensor:
    """Resamples to 44.1 kHz by FFT.

    The decoder gives 2048 samples per latent at 25 latents a second: 51.2 kHz.
    """
    length = wave.shape[-1] * 441 // 512
    spectrum = torch.fft.rfft(wave)[..., : length // 2 + 1]
    # The last bin is now the Nyquist bin, so it must also carry its negative frequency.
    if length % 2 == 0:
        spectrum[..., -1] *= 2
    return torch.fft.irfft(spectrum, length) * (length / wave.shape[-1])


def _names(blocks: int) -> dict[str, str]:
    """diffusers' name for each of the checkpoint's modules."""
    names = {"layers.0": "conv1", f"layers.{blocks + 1}": "snake1", f"layers.{blocks + 2}": "conv2"}
    for block in range(blocks):
        old, new = f"layers.{block + 1}.layers", f"block.{block}"
        names |= {f"{old}.0": f"{new}.snake1", f"{old}.1": f"{new}.conv_t1"}
        for unit in (1, 2, 3):
            for index, part in enumerate(("snake1", "conv1", "snake2", "conv2")):
                names[f"{old}.{unit + 1}.layers.{index}"] = f"{new}.res_unit{unit}.{part}"
    return names
