"""The text stages of Stable Diffusion and SDXL, which use CLIP's text encoders."""

from collections.abc import Sequence

import torch

from models.families.common.text import tokenize
from models.families.protocol import Encoding, Prompt
from models.loading.loader import Loader


class SdText:
    def __init__(self, loader: Loader) -> None:
        self._tokenizer, self._encoder = loader.processor("tokenizer"), loader.model("text_encoder")
        self._device = loader.device

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        texts = [prompt.text for prompt in prompts]
        tokens, cuts = tokenize(self._tokenizer, texts, self._tokenizer.model_max_length, self._device)
        masked = getattr(self._encoder.config, "use_attention_mask", False)
        rows = self._encoder(tokens.input_ids, attention_mask=tokens.attention_mask if masked else None)[0]
        return [Encoding({"text": text}, cut) for text, cut in zip(rows, cuts, strict=True)]


class SdxlText:
    """Concatenates each encoder's penultimate hidden states, and adds the pooled projection."""

    def __init__(self, loader: Loader) -> None:
        suffixes = ("", "_2") if "text_encoder" in loader.checkpoint.components() else ("_2",)
        self._pairs = [
            (loader.processor(f"tokenizer{s}"), loader.model(f"text_encoder{s}")) for s in suffixes
        ]
        self._device = loader.device

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        texts = [prompt.text for prompt in prompts]
        outputs, cuts = [], []
        for tokenizer, encoder in self._pairs:
            tokens, cut = tokenize(tokenizer, texts, tokenizer.model_max_length, self._device)
            outputs.append(encoder(tokens.input_ids, output_hidden_states=True))
            cuts.append(cut)
        rows = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        pooled = next(output[0] for output in outputs if output[0].ndim == 2)
        return [
            Encoding({"text": rows[i], "pooled": pooled[i]}, cuts[0][i] or cuts[-1][i])
            for i in range(len(texts))
        ]
