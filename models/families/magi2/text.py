"""MAGI-2's text encoder stage, which takes prompt embeddings from Qwen3.5's hidden states."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, Qwen3_5TextModel

from models.errors import SetupError
from models.families.common.text import count_tokens, truncation
from models.families.magi2.captions import FIGURE, render_caption, with_image_reference
from models.families.magi2.config import TEXT_ENCODER, Magi2Config
from models.families.magi2.weights import check_names
from models.families.protocol import Encoding, Prompt
from models.loading.loader import Loader
from models.out_of_memory import is_out_of_memory

# Chinese, Japanese and Korean characters. MAGI-2 was trained with each of them tokenized separately.
_CJK = "[\u1100-\u11ff\u2e80-\ua4cf\ua840-\ud7af\uf900-\ufaff\ufe30-\ufe4f\uff65-\uffdc\U00020000-\U0002ffff]"
UNUSED_LAYERS = 2  # the features are the output of the third layer from the end


class Magi2Text:
    def __init__(self, loader: Loader, config: Magi2Config) -> None:
        self._device, self._limit, self._width = (
            loader.device,
            config.text_length,
            config.arch.text_in_channels,
        )
        self._tokenizer = _load(loader, AutoTokenizer)
        backend = self._tokenizer.backend_tokenizer
        stages = pre_tokenizers.Split(Regex(_CJK), "isolated"), backend.pre_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Sequence([stage for stage in stages if stage is not None])

        arguments = loader.loading_arguments(Qwen3_5TextModel) | {"dtype": loader.dtype}
        encoder, info = _load(loader, Qwen3_5TextModel, output_loading_info=True, **arguments)
        where = f"{TEXT_ENCODER} in {loader.checkpoint.source}"
        check_names(where, info["missing_keys"], ())
        if (width := encoder.config.hidden_size) != self._width:
            raise SetupError(
                f"{where} is {width} wide, but the transformer's text_in_channels is {self._width}"
            )
        encoder.layers, encoder.norm = encoder.layers[:-UNUSED_LAYERS], torch.nn.Identity()
        self._encoder = loader.adopt(TEXT_ENCODER, encoder)
        loader.mapped.add(TEXT_ENCODER)

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        return [self._encode(prompt) for prompt in prompts]

    def _encode(self, prompt: Prompt) -> Encoding:
        pictured = prompt.task == "i2v" and not prompt.negative
        text = render_caption(with_image_reference(prompt.text) if pictured else prompt.text)
        count = count_tokens(self._tokenizer, text)
        tokens = self._tokenizer(text, truncation=True, max_length=self._limit, return_offsets_mapping=True)
        if count:
            ids = torch.tensor([tokens.input_ids], device=self._device)
            rows = self._encoder(ids, use_cache=False).last_hidden_state[0]
        else:  # an empty negative prompt
            rows = torch.zeros(0, self._width, device=self._device)
        tensors = {"text": rows}
        if pictured:
            tensors["figure"] = _figure(rows, tokens.offset_mapping, text.find(FIGURE))
        return Encoding(tensors, truncation(count, self._limit))


def _figure(rows: torch.Tensor, spans: Sequence[tuple[int, int]], at: int) -> torch.Tensor:
    """The mean embedding of the tokens of "<Figure 1>", or zeros if truncation removed them."""
    named = [i for i, (start, end) in enumerate(spans) if at >= 0 and start < at + len(FIGURE) and end > at]
    return rows[named].float().sum(0, keepdim=True) / max(1, len(named))


def _load(loader: Loader, cls: Any, **kwargs: Any) -> Any:
    source, revision = loader.checkpoint.source, loader.checkpoint.revision
    try:
        return cls.from_pretrained(
            source, subfolder=TEXT_ENCODER, revision=revision, trust_remote_code=False, **kwargs
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(f"cannot load {TEXT_ENCODER} from {source}: {error}") from error
