"""LTX-2's text stage. Its connectors turn all of Gemma's hidden states into video and audio embeddings."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from models.families.common.text import count_tokens, tokenize
from models.families.protocol import Encoding, Prompt
from models.loading.loader import Loader


class Ltx2Text:
    def __init__(self, loader: Loader, length: int) -> None:
        self._tokenizer = loader.processor("tokenizer")
        self._tokenizer.padding_side = "left"
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        self._encoder = loader.model("text_encoder")
        self._connectors = loader.model("connectors")
        self._device, self._dtype, self._length = loader.device, loader.dtype, length

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        # One at a time: a prompt's stacked states take 0.4 GB.
        return [self._encode(prompt.text.strip()) for prompt in prompts]

    def _encode(self, text: str) -> Encoding:
        length = self._length
        tokens, [cut] = tokenize(self._tokenizer, [text], length, self._device)
        # Gemma masks the padding and the connectors blank its rows, so only the real tokens are encoded.
        start = length - max(1, min(count_tokens(self._tokenizer, text), length))
        layers = self._encoder(
            input_ids=tokens.input_ids[:, start:],
            attention_mask=tokens.attention_mask[:, start:],
            position_ids=torch.arange(start, length, device=self._device)[None],
            output_hidden_states=True,
            use_cache=False,
            logits_to_keep=1,
        ).hidden_states
        states = pad(torch.stack(layers, dim=-1).flatten(2).to(self._dtype), (0, 0, start, 0))
        # The mask that comes back is all ones: the transformer attends to every row.
        video, audio, _ = self._connectors(states, tokens.attention_mask, padding_side="left")
        return Encoding({"video": video[0], "audio": audio[0]}, cut)
