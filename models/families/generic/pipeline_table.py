"""What diffusers' pipelines fix inside their code, so that neither a signature nor a config file shows it.

The values are those of diffusers 0.43. Names are written without their "Pipeline" suffix. A test fails when
diffusers gains a pipeline that this family could serve: read its `__init__` and `check_inputs`, and add it.
"""

from typing import TypeVar

Value = TypeVar("Value")


def _pipelines(names: str) -> frozenset[str]:
    return frozenset(name if "Pipeline" in name else f"{name}Pipeline" for name in names.split())


def _by_pipeline(names_by_value: dict[Value, str]) -> dict[str, Value]:
    return {name: value for value, names in names_by_value.items() for name in _pipelines(names)}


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
        (848, 480): "Mochi",
    }
)

# No config file records a frame rate. These are the rates of the pipelines' examples or model cards.
FPS = _by_pipeline(
    {
        8: "AnimateDiffPAG AnimateDiff AnimateDiffSDXL CogVideoX EasyAnimate Latte",
        15: "Allegro HunyuanVideo15 HunyuanVideo",
        16: "AnyFlowFAR AnyFlow Cosmos2_5_PredictBase SanaVideo Wan",
        24: "Helios Kandinsky5T2V LTXCondition LTX MotifVideo SkyReelsV2DiffusionForcing SkyReelsV2",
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
