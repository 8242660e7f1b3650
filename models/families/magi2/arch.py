"""The config of MAGI-2's transformer. The release has no config file, so the defaults are its values."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from models.errors import SetupError
from models.families.magi2.constants import LATENT_MEAN

MODALITIES = 3
VIDEO, AUDIO, TEXT = range(MODALITIES)
TIME_FEATURES = 64

# The authors' keys that have another name here.
_RENAMED = {
    "mhc_config.num_stream": "streams",
    "moe_config.moe_layers": "moe_layers",
    "moe_config.num_heads": "moe_heads",
    "moe_config.num_experts": "experts",
    "moe_config.top_k": "top_k",
    "moe_config.route_scale": "route_scale",
    "moe_config.expert_intermediate_size": "expert_size",
    "moe_config.shared_expert_intermediate_size": "shared_size",
    "moe_config.modality_specific_expert_intermediate_size": "modality_size",
    "num_query_groups": "heads",
}
# Keys for which only the released value is implemented.
_FIXED = {
    "video_in_channels": len(LATENT_MEAN),
    "activation_type": "swiglu7",
    "attn_softcap": -1.0,
    "attn_gating.enable": True,
    "attn_sinks.enable": True,
    "attn_sinks.sink_token_num": 1,
    "mhc_config.enable": True,
    "moe_config.score_func": "sigmoid",
    "moe_config.route_norm": True,
}
_TRAINING_ONLY = ("params_dtype", "mhc_config.alpha_init")


@dataclass(frozen=True)
class TransformerConfig:
    num_layers: int = 40
    hidden_size: int = 3072
    head_dim: int = 128
    heads: int = 24
    video_in_channels: int = 48
    audio_in_channels: int = 64
    text_in_channels: int = 5120
    intermediate_factor: float = 4.0
    # Multimodal layers, which have separate weights for each modality.
    mm_layers: tuple[int, ...] = (0, 1, 38, 39)
    streams: int = 4
    moe_layers: tuple[int, ...] = tuple(range(2, 38))
    moe_heads: int = 12
    experts: int = 256  # per head
    top_k: int = 6
    route_scale: float = 4.9
    expert_size: int = 1280
    shared_size: int = 1280
    modality_size: int = 1280

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TransformerConfig":
        """Parses an `arch_config` that uses the authors' keys. Missing keys keep the released values."""
        names = {f.name: f.name for f in fields(cls) if f.name not in _RENAMED.values()} | _RENAMED
        values = {}
        for key, value in _flatten(config).items():
            if key in _FIXED:
                if value != _FIXED[key]:
                    raise SetupError(f"arch_config.{key} must be {_FIXED[key]!r}, not {value!r}")
            elif key in names:
                values[names[key]] = validate_like_default(
                    getattr(cls, names[key]), value, f"arch_config.{key}"
                )
            elif key not in _TRAINING_ONLY:
                raise SetupError(f"arch_config has no key {key}; valid: {', '.join(names)}")
        return cls(**values)

    def __post_init__(self) -> None:
        rules = {
            "hidden_size must be head_dim x num_query_groups": self.hidden_size == self.head_dim * self.heads,
            "head_dim must be a multiple of 8": self.head_dim % 8 == 0,
            "moe_config.num_heads must divide hidden_size": self.hidden_size % self.moe_heads == 0,
            "moe_config.top_k must be at most num_experts": self.top_k <= self.experts,
            f"hidden_size x num_stream must be at least {TIME_FEATURES}": self.width >= TIME_FEATURES,
            "mm_layers and moe_layers must be below num_layers": all(
                layer < self.num_layers for layer in self.mm_layers + self.moe_layers
            ),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise SetupError(f"arch_config: {'; '.join(broken)}")

    @property
    def width(self) -> int:
        """The width of all residual streams concatenated."""
        return self.streams * self.hidden_size

    @property
    def dense_size(self) -> int:
        return int(self.hidden_size * self.intermediate_factor * 2 / 3) // 128 * 128

    def weight_sets(self, layer: int) -> int:
        return MODALITIES if layer in self.mm_layers else 1

    def own_moe_heads(self, ranks: int, rank: int) -> range:
        """The MoE heads that a rank holds.

        They are split in equal chunks, so the last ranks may get fewer or none.
        """
        each = -(-self.moe_heads // ranks)
        return range(self.moe_heads)[rank * each : (rank + 1) * each]

    def weight_bytes(self, ranks: int, itemsize: int) -> int:
        """Weights on the rank that holds most. Large matrices use `itemsize`; everything else is float32."""
        c, n, latents = self.hidden_size, self.streams, self.video_in_channels + self.audio_in_channels
        rows, e = len(self.own_moe_heads(ranks, 0)) * self.experts, c // self.moe_heads
        mixing = 2 * n + n * n
        large, small = 0, self.width * (2 * latents + self.text_in_channels + 5) + self.head_dim // 8
        for layer in range(self.num_layers):
            m = self.weight_sets(layer)
            large += m * c * (4 * c + self.heads)
            small += (
                m * (self.width + c + 2 * self.head_dim) + 2 * ((self.width + 1) * mixing + 3) + self.heads
            )
            if layer in self.moe_layers:
                large += 2 * c * c + 3 * c * (self.shared_size + MODALITIES * self.modality_size)
                large += 3 * rows * e * self.expert_size
                small += MODALITIES * c + rows * (e + 2)
            else:
                large += 3 * m * c * self.dense_size
                small += m * c
        return large * itemsize + small * 4


def validate_like_default(default: Any, value: Any, key: str) -> Any:
    """Returns `value` if it is of the same kind as the default: a positive number, or a list of layers."""
    if isinstance(default, tuple):
        if isinstance(value, list) and all(type(v) is int and v >= 0 for v in value):
            return tuple(value)
        raise SetupError(f"{key} must be a list of layer numbers, not {value!r}")
    if type(value) in (int, type(default)) and 0 < value < 2**31:
        return value
    raise SetupError(
        f"{key} must be a positive {'integer' if type(default) is int else 'number'}, not {value!r}"
    )


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat
