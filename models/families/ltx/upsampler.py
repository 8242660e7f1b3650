"""The latent upsampler, which doubles the width and height of a clip's latents between two stages."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from models.errors import SetupError
from models.families.ltx.upsampler_config import CONFIG, UPSAMPLER
from models.loading.checkpoint import Checkpoint
from models.loading.components.building import build
from models.loading.components.location import WeightFiles, in_folder
from models.loading.components.matching import match_tensors
from models.loading.components.stored import list_tensors
from models.loading.components.survey import about, own_files
from models.loading.digest import tensor_digest
from models.loading.loader import Loader
from models.loading.variants import choose_weights

_WITHIN_A_CHANNEL = (2, 3, 4)


class Upsampler:
    """Follows LTXLatentUpsamplePipeline and LTX2LatentUpsamplePipeline."""

    def __init__(self, loader: Loader, folder: Checkpoint, options: Mapping[str, Any]) -> None:
        with about(f"options: {UPSAMPLER}"):
            self._model = loader.adopt(UPSAMPLER, _load(loader, folder))
        mean, std = _latent_statistics(loader)
        self._mean, self._std = mean, std / loader.checkpoint.config("vae").get("scaling_factor", 1.0)
        self._options, self._dtype = options, loader.dtype

    def __call__(self, video: torch.Tensor) -> torch.Tensor:
        """[batch, channels, frames, height, width], normalised. The model works on the VAE's own scale."""
        small = video * self._std + self._mean
        large = self._model(small.to(self._dtype)).float()
        if factor := self._options["adain_factor"]:
            large = large.lerp(_with_statistics_of(small, large), factor)
        if compression := 0.75 * self._options["tone_map_compression_ratio"]:
            large = large * (1 - 0.8 * compression * torch.sigmoid(4 * compression * (large.abs() - 1)))
        return (large - self._mean) / self._std


def _with_statistics_of(reference: torch.Tensor, video: torch.Tensor) -> torch.Tensor:
    """Gives each channel the reference's mean and deviation, so that colours do not drift."""
    std, mean = torch.std_mean(video, _WITHIN_A_CHANNEL, keepdim=True)
    wanted_std, wanted_mean = torch.std_mean(reference, _WITHIN_A_CHANNEL, keepdim=True)
    return (video - mean) / std * wanted_std + wanted_mean


def _load(loader: Loader, folder: Checkpoint) -> torch.nn.Module:
    """`Loader.model` cannot, since the upsampler need not be in the checkpoint or its model_index.json."""
    config = folder.json(CONFIG)
    files = in_folder(Checkpoint(folder.source, folder.revision), folder.subfolder, UPSAMPLER)
    files.download()
    with torch.device("meta"):
        outline = getattr(diffusers, config["_class_name"]).from_config(config)
    match = match_tensors(outline, list_tensors(files), UPSAMPLER, "")
    return build(outline, match, loader.dtype, loader.weights_device)


def _latent_statistics(loader: Loader) -> list[torch.Tensor]:
    """The latents' mean and deviation. They are among the VAE's weights, of which nothing else is read."""
    files = own_files(loader.checkpoint, "vae", loader.options) or _usual_vae_files(loader)
    files.download()
    sources, found = loader.match("vae", files)[1].sources, []
    for name in ("latents_mean", "latents_std"):
        values = sources[name].stored.read().float()
        loader.digests[name] = tensor_digest(values)
        found.append(values.to(loader.device).view(1, -1, 1, 1, 1))
    return found


def _usual_vae_files(loader: Loader) -> WeightFiles:
    checkpoint, options = loader.checkpoint, loader.options
    weights = choose_weights(checkpoint, "vae", options.vae_dtype or options.dtype)
    if weights is None:
        raise SetupError(f"{checkpoint.location} has no weights for its vae; download it again")
    names = tuple(map(checkpoint.path, weights.names(checkpoint)))
    return WeightFiles(Checkpoint(checkpoint.source, checkpoint.revision), names)
