"""What diffusers' pipelines fix inside their code, so that neither a signature nor a config file shows it.

The values are those of diffusers 0.43. Names are written without their "Pipeline" suffix. A test fails when
diffusers gains a pipeline that this family could serve: read its `__init__` and `check_inputs`, and add it.
"""

from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")


def _pipelines(names: str) -> frozenset[str]:
    return frozenset(name if "Pipeline" in name else f"{name}Pipeline" for name in names.split())


def _by_pipeline(names_by_value: dict[Value, str]) -> dict[str, Value]:
    return {name: value for value, names in names_by_value.items() for name in _pipelines(names)}


def base_of(pipeline: str) -> str:
    return VARIANT_OF.get(pipeline, pipeline)


def look_up(table: Mapping[str, Value], pipeline: str) -> Value | None:
    """The pipeline's own entry, or else that of the text pipeline of which it is a variant."""
    return table.get(pipeline, table.get(base_of(pipeline)))


# A signature does not show whether `image` is a first frame, a picture to edit, or one that sets the size.
# So only the pipelines in the next three tables get inputs. All of them can make the size that is asked for.

# Pipelines that need an input, by the text pipeline whose entries in the tables below hold for them too.
VARIANT_OF = _by_pipeline(
    {
        "ChromaPipeline": "ChromaImg2Img",
        "CogVideoXPipeline": "CogVideoXFunControl CogVideoXImageToVideo CogVideoXVideoToVideo",
        "CosmosTextToWorldPipeline": "Cosmos2VideoToWorld CosmosVideoToWorld",
        "FluxPipeline": "FluxControl FluxFill FluxImg2Img FluxInpaint",
        "HunyuanVideo15Pipeline": "HunyuanVideo15ImageToVideo",
        "HunyuanVideoPipeline": "HunyuanSkyreelsImageToVideo HunyuanVideoImageToVideo",
        "Kandinsky5T2VPipeline": "Kandinsky5I2V",
        "KolorsPipeline": "KolorsImg2Img",
        "LTX2Pipeline": "LTX2ImageToVideo",
        "LTXPipeline": "LTXImageToVideo",
        "MotifVideoPipeline": "MotifVideoImage2Video",
        "QwenImagePipeline": "QwenImageEdit QwenImageEditPlus QwenImageImg2Img QwenImageInpaint",
        "SanaVideoPipeline": "SanaImageToVideo",
        "SkyReelsV2Pipeline": "SkyReelsV2ImageToVideo",
        "SkyReelsV2DiffusionForcingPipeline": "SkyReelsV2DiffusionForcingImageToVideo",
        "StableDiffusion3Pipeline": (
            "StableDiffusion3Img2Img StableDiffusion3Inpaint StableDiffusion3PAGImg2Img"
        ),
        "StableDiffusionPipeline": (
            "StableDiffusionImg2Img StableDiffusionInpaint StableDiffusionInstructPix2Pix "
            "StableDiffusionPAGImg2Img StableDiffusionPAGInpaint"
        ),
        "StableDiffusionXLPipeline": (
            "StableDiffusionXLImg2Img StableDiffusionXLInpaint StableDiffusionXLInstructPix2Pix "
            "StableDiffusionXLPAGImg2Img StableDiffusionXLPAGInpaint"
        ),
        "WanPipeline": "LucyEdit WanImageToVideo WanVideoToVideo",
        "ZImagePipeline": "ZImageImg2Img ZImageInpaint",
    }
)

# Text-to-video pipelines whose optional `image` is the first frame.
TAKES_FIRST_FRAME = _pipelines("Cosmos2_5_PredictBase Helios")

# Pipelines that edit their `image` by instruction. Above 1, the limit is what the model's authors advise.
MAX_REFERENCES = _by_pipeline(
    {
        1: (
            "BriaFibo2 DreamLiteMobile DreamLite FluxKontext GlmImage QwenImage21 QwenImageEdit "
            "StableDiffusionInstructPix2Pix StableDiffusionXLInstructPix2Pix ZImageOmni"
        ),
        3: "QwenImageEditPlus",
        4: "Flux2KleinKV Flux2Klein",
        6: "Flux2",
    }
)

# These bring the picture to the result's size. The other editing pipelines keep its proportions.
STRETCHES_REFERENCE = _pipelines(
    "DreamLiteMobile DreamLite StableDiffusionInstructPix2Pix StableDiffusionXLInstructPix2Pix"
)

# The shortest side of a picture to edit, and the largest ratio of its sides. Qwen's processor refuses a
# ratio of 200, but only after the pipeline has rounded the short side, which can nearly double it.
REFERENCE_LIMITS = _by_pipeline(
    {
        (64, 8): "Flux2KleinKV Flux2Klein Flux2 ZImageOmni",
        (1, 100): "QwenImageEdit QwenImageEditPlus",
    }
)

# With `strength`, these run steps x strength rounded up. The others round it down.
ROUNDS_STEPS_UP = _pipelines("Chroma Flux QwenImage StableDiffusion3 ZImage")

# `check_inputs` requires the width and height to be multiples of this many pixels.
SIZE_MULTIPLE = _by_pipeline(
    {
        8: (
            "Allegro AltDiffusion AnimateDiffPAG AnimateDiff AnimateDiffSDXL CogVideoX CogView3Plus "
            "HunyuanDiTPAG HunyuanDiT KolorsPAG Kolors LDMTextToImage LatentConsistencyModel Latte Mochi "
            "PixArtAlpha PixArtSigmaPAG PixArtSigma SemanticStableDiffusion "
            "StableDiffusionLDM3D StableDiffusionPAG "
            "StableDiffusionPanorama StableDiffusionParadigms StableDiffusion StableDiffusionPipelineSafe "
            "StableDiffusionSAG StableDiffusionXLPAG StableDiffusionXL StableUnCLIP TextToVideoSD "
            "TextToVideoZero TextToVideoZeroSDXL VersatileDiffusionTextToImage"
        ),
        16: (
            "AnyFlowFAR AnyFlow BriaFibo CogView4 Cosmos2TextToImage Cosmos2_5_PredictBase "
            "CosmosTextToWorld EasyAnimate Helios HunyuanVideo Kandinsky5T2V SkyReelsV2DiffusionForcing "
            "SkyReelsV2 Wan"
        ),
        32: "LTX2Condition LTX2InContext LTX2 LTXCondition LTX SanaPAG Sana SanaSprint SanaVideo",
    }
)

# Their VAE adds three frames to an even number of latent frames, so the frame count takes double steps.
ODD_LATENT_FRAMES = _pipelines("CogVideoXFunControl CogVideoXImageToVideo CogVideoXVideoToVideo")

# These pack 2 x 2 latent pixels into a token themselves, so a side is a multiple of twice the VAE's stride.
PACKS_LATENTS = _pipelines(
    "AuraFlow Bria Chroma Flux2KleinKV Flux2Klein Flux2 FluxKontext Flux HunyuanImage LongCatImage "
    "Lumina2 Lumina NucleusMoEImage OmniGen OvisImage QwenImage21 QwenImage"
)

# `default_sample_size`, the default side in latent pixels, where it does not come from the model's config.
DEFAULT_SAMPLE_SIZE = _by_pipeline(
    {
        64: "BriaFibo HunyuanImage",
        128: (
            "BriaFibo2 Chroma DreamLiteMobile DreamLite Flux2KleinKV Flux2Klein Flux2 FluxKontext Flux "
            "HiDreamImage LongCatImage NucleusMoEImage OmniGen OvisImage QwenImage"
        ),
    }
)

# `default_width` and `default_height`, in pixels.
DEFAULT_SIZE = _by_pipeline(
    {
        (704, 512): "LTXCondition",
        (720, 480): "CogVideoXFunControl CogVideoXImageToVideo CogVideoXVideoToVideo",
        (848, 480): "Mochi",
    }
)

# No config file records a frame rate. These are the rates of the pipelines' examples or model cards.
FPS = _by_pipeline(
    {
        8: "AnimateDiffPAG AnimateDiff AnimateDiffSDXL CogVideoX EasyAnimate Latte",
        15: "Allegro HunyuanVideo15 HunyuanVideo",
        16: "AnyFlowFAR AnyFlow Cosmos2_5_PredictBase SanaVideo Wan",
        24: (
            "Helios Kandinsky5T2V LTXCondition LTX LucyEdit MotifVideo SkyReelsV2DiffusionForcing SkyReelsV2"
        ),
        30: "CosmosTextToWorld Mochi",
    }
)

# The values of the transformer's `sample_size` for which `use_resolution_binning` has a table of sizes.
BINNED_SAMPLE_SIZES = _by_pipeline(
    {
        (16, 32, 64, 128): "SanaPAG Sana",
        (22, 30): "SanaVideo",
        (32,): "SanaSprint",
        (32, 64, 128): "PixArtAlpha",
        (32, 64, 128, 256): "PixArtSigmaPAG PixArtSigma",
    }
)

# Guidance is on when the scale is above 0, and not above 1 as elsewhere.
GUIDED_ABOVE_ZERO = _pipelines("Krea2 ZImageOmni ZImage")

# These run an fp16 VAE in float32 if its config says `force_upcast`.
UPCASTS_VAE = _pipelines(
    "Amused AnimateDiffSDXL AuraFlow KolorsPAG Kolors StableDiffusionXLPAG StableDiffusionXL "
    "TextToVideoZeroSDXL"
)
