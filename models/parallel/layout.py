"""`ParallelLayout`: how one denoiser replica's work is divided among its ranks. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelLayout:
    cfg: int = 1
    sequence: int = 1  # Ulysses
    ring: int = 1
    tensor: int = 1
    shard_weights: bool = False

    @property
    def ranks(self) -> int:
        return self.cfg * self.sequence * self.ring * self.tensor

    @property
    def token_shards(self) -> int:
        """How many parts the tokens are split into."""
        return self.sequence * self.ring

    @property
    def ranks_on_one_node(self) -> int:
        """Ulysses and tensor parallelism wait for their exchanges in every block, so they need fast links."""
        return self.sequence * self.tensor

    @property
    def degrees(self) -> dict[str, int]:
        """By config key."""
        return {
            "cfg_parallel": self.cfg,
            "sequence_parallel": self.sequence,
            "ring_parallel": self.ring,
            "tensor_parallel": self.tensor,
        }

    def as_settings(self) -> dict[str, int | bool]:
        """The config keys that give this layout."""
        return self.degrees | {"shard_weights": self.shard_weights}
