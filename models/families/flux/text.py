"""FLUX.1's text stage: T5 gives an embedding for each token, and CLIP one pooled embedding."""

from collections.abc import Sequence

from models.families.common.text import tokenize
from models.families.protocol import Encoding, Prompt
from models.loading.loader import Loader


class FluxText:
    def __init__(self, loader: Loader, length: int) -> None:
        self._clip_tokenizer, self._clip = loader.processor("tokenizer"), loader.model("text_encoder")
        self._t5_tokenizer, self._t5 = loader.processor("tokenizer_2"), loader.model("text_encoder_2")
        self._length, self._device = length, loader.device

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        texts = [prompt.text for prompt in prompts]
        clip_length = self._clip_tokenizer.model_max_length
        short, short_cuts = tokenize(self._clip_tokenizer, texts, clip_length, self._device)
        long, long_cuts = tokenize(self._t5_tokenizer, texts, self._length, self._device)
        pooled = self._clip(short.input_ids).pooler_output
        rows = self._t5(long.input_ids).last_hidden_state  # unmasked, so the padding cannot be left out
        return [
            Encoding({"text": rows[i], "pooled": pooled[i]}, long_cuts[i] or short_cuts[i])
            for i in range(len(texts))
        ]
