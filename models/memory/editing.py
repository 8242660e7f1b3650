"""How each editing model reads its pictures: their sizes, and the text tokens that they become."""

from models.families.flux import Flux
from models.families.flux2 import Klein
from models.families.generic import Generic
from models.families.protocol import Family
from models.memory.inputs import EditedPictures, Scaling

# A pipeline that is not listed counts as seeing its pictures at the result's size.
_SCALINGS: dict[str, Scaling] = {
    "Flux2KleinKVPipeline": "shrunk",
    "Flux2KleinPipeline": "shrunk",
    "Flux2Pipeline": "shrunk",
    "FluxKontextPipeline": "kontext",
    "QwenImageEditPipeline": "megapixel",
    "QwenImageEditPlusPipeline": "megapixel",
}
# Qwen's text encoder makes a token of 28 x 28 pixels, from a picture that is scaled to this area.
_TEXT_TOKENS = {"QwenImageEditPipeline": 1024**2 // 28**2, "QwenImageEditPlusPipeline": 384**2 // 28**2}


def edited_pictures(family: Family) -> EditedPictures:
    scaling: Scaling = "result"
    if isinstance(family, Flux):
        scaling = "kontext" if family.auto_resize else "own"
    elif isinstance(family, Klein):
        scaling = "shrunk"
    elif isinstance(family, Generic):
        scaling = _SCALINGS.get(family.pipeline, scaling)
    return EditedPictures(scaling, family.card.grid.width.step)


def text_tokens_per_picture(family: Family) -> int:
    return _TEXT_TOKENS.get(family.pipeline, 0) if isinstance(family, Generic) else 0
