import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
from transformers import (
    AutoTokenizer,
    CLIPImageProcessor,
    CLIPVisionConfig,
    CLIPVisionModelWithProjection,
    UMT5Config,
    UMT5EncoderModel,
)

from models import demo

FORMS = (
    "2.1-t2v",
    "2.1-i2v",
    "2.2-t2v-a14b",
    "2.2-i2v-a14b",
    "2.2-ti2v",
    "2.1-flf2v",
    "2.1-vace",
    "2.2-vace-a14b",
)


def save_wan(form, folder):
    torch.manual_seed(FORMS.index(form))
    ti2v, clip, i2v = form == "2.2-ti2v", form in ("2.1-i2v", "2.1-flf2v"), "-i2v" in form
    flf2v, vace = form == "2.1-flf2v", "vace" in form
    patched = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}

    def transformer():
        model = (WanVACETransformer3DModel if vace else WanTransformer3DModel)(
            num_attention_heads=4,
            attention_head_dim=12,
            in_channels=12 if i2v or flf2v else 4,
            out_channels=4,
            text_dim=32,
            freq_dim=32,
            ffn_dim=64,
            num_layers=2,
            image_dim=16 if clip else None,
            added_kv_proj_dim=48 if clip else None,
            pos_embed_seq_len=10 if flf2v else None,
            **{"vace_layers": [0, 1], "vace_in_channels": 2 * 4 + 64} if vace else {},
        )
        if flf2v:  # it starts as zeros, which would hide the order of the two pictures
            torch.nn.init.normal_(model.condition_embedder.image_embedder.pos_embed)
        return model

    text = UMT5Config(vocab_size=39, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    parts = {
        "tokenizer": AutoTokenizer.from_pretrained(demo.FOLDER / "tokenizer"),
        "text_encoder": UMT5EncoderModel(text),
        "scheduler": UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "vae": AutoencoderKLWan(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 2, 2, 2],
            num_res_blocks=1,
            latents_mean=[0.1, -0.2, 0.3, 0.0],
            latents_std=[1.5, 0.7, 1.0, 2.0],
            **(patched | {"scale_factor_spatial": 16} if ti2v else {}),
        ),
        "transformer": transformer(),
    }
    if not vace:
        parts["expand_timesteps"] = ti2v
    if "a14b" in form:
        parts |= {"transformer_2": transformer(), "boundary_ratio": 0.875}
    if clip:
        vision = CLIPVisionConfig(
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=16,
            patch_size=8,
        )
        parts["image_encoder"] = CLIPVisionModelWithProjection(vision)
        parts["image_processor"] = CLIPImageProcessor(size=16, crop_size=16)
    pipeline = WanVACEPipeline if vace else WanImageToVideoPipeline if i2v or flf2v else WanPipeline
    pipeline(**parts).save_pretrained(folder)
    return folder
