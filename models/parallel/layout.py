"""`ParallelLayout`: how one denoiser replica's work is divided among its ranks. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelLayout:
    cfg: int = 1
    sequence: int = 1  # Ulysses
    ring: int = 1
    tensor: int = 1
    shard_weights: bool = False
    repeat: int = 1  # ranks that all compute the same, and are there only to hold shards
    ranks_per_copy: int = 0  # so many neighbours share a copy of the sharded weights; 0 is all the ranks

    @property
    def ranks(self) -> int:
        return self.cfg * self.sequence * self.ring * self.tensor * self.repeat

    @property
    def weight_shards(self) -> int:
        """How many parts `shard_weights` divides a weight into, or a tensor-parallel rank's share of one."""
        return (self.ranks_per_copy or self.ranks) // self.tensor if self.shard_weights else 1

    @property
    def token_shards(self) -> int:
        """How many parts the tokens are split into."""
        return self.sequence * self.ring

    @property
    def ranks_on_one_node(self) -> int:
        """Ulysses and tensor parallelism wait for their exchanges in every block, so they need fast links."""
        return self.sequence * self.tensor * self.repeat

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
        return self.degrees | {"shard_weights": self.repeat if self.repeat > 1 else self.shard_weights}
