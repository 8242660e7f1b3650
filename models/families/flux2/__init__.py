"""FLUX.2 klein, distilled and base: text to image, and editing by instruction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from models.errors import Refused, SetupError
from models.families.common.configs import require_components
from models.families.common.options import integer_list, read_options
from models.families.flux import EDIT, OPTIONS, read_card
from models.families.flux.references import Size, klein_size, whole_tokens
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec import Spec

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = ("Flux2KleinPipeline", "Flux2KleinInpaintPipeline")
MIN_SIDE, MAX_PROPORTION = 64, 8  # of a picture to edit, as in the stock pipeline
# The text encoder layers whose hidden states are concatenated for the transformer. No config file has them.
TEXT_LAYERS = {"text_encoder_out_layers": integer_list([9, 18, 27])}


@dataclass
class Klein(Family):
    text_length: int
    text_layers: tuple[int, ...]
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        if not self.card.guided_by and (spec.guidance_scale or 0) > 1:
            raise Refused(
                "this model is distilled to run at guidance_scale 1; omit it, or use a klein base model",
                "guidance_scale",
            )
        return []

    def check_picture(self, spec: Spec, size: Size) -> None:
        if min(size) < MIN_SIDE or max(size) > MAX_PROPORTION * min(size):
            raise Refused(
                f"a picture to edit needs sides of {MIN_SIDE} pixels or more, and one at most "
                f"{MAX_PROPORTION} times the other, not {size[0]}x{size[1]}"
            )

    def reference_size(self, size: Size) -> Size:
        """The size at which the model sees a picture to edit. Its tokens join the result's."""
        return whole_tokens(klein_size(size), self.card.grid.width.step)

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.flux2.stages import KleinText

        return KleinText(loader, self.text_length, self.text_layers)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.flux2.stages import KleinDenoiser

        return KleinDenoiser(loader, self.text_length)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.flux2.stages import KleinVae

        return KleinVae(loader, self.card.grid.width.step)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    length, layers = read_options("flux2", options, OPTIONS | TEXT_LAYERS).values()
    require_components(
        checkpoint, "flux2", "text_encoder", "tokenizer", "vae", transformer="Flux2Transformer2DModel"
    )
    if checkpoint.json(INDEX).get("is_distilled"):
        card = read_card(checkpoint, "flux2", {"steps": 4, "guidance_scale": 1.0}, guided_by=())
    else:
        card = read_card(checkpoint, "flux2", {"steps": 50, "guidance_scale": 4.0}, ("guidance_scale",))
    _check_layers(checkpoint, layers)
    card = replace(card, tasks=(*card.tasks, "edit"), task_inputs={"edit": EDIT})
    return Klein(checkpoint, card, length, tuple(layers))


def _check_layers(checkpoint: Checkpoint, layers: list[int]) -> None:
    encoder = checkpoint.config("text_encoder")
    if "num_hidden_layers" not in encoder:
        raise SetupError("the flux2 family needs klein's Qwen3 text encoder; try family: generic")
    depth = encoder["num_hidden_layers"]
    count = checkpoint.config("transformer")["joint_attention_dim"] // encoder["hidden_size"]
    if len(layers) != count or max(layers) > depth:
        raise SetupError(
            f"options: text_encoder_out_layers is {layers!r}, but this checkpoint needs "
            f"a list of {count} layer numbers from 0 to {depth}"
        )
