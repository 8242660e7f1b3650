"""Chooses the groups of heads in which Ulysses overlaps its exchange with attention. It needs no torch."""

# A fused kernel gives each multiprocessor one tile at a time: 128 queries of one head.
TILE = 128
# The fewest tiles in a group of heads. With about eight for each multiprocessor of a large GPU, few of them
# idle while the last ones finish. It is not read from the card, since all ranks must make the same groups.
MIN_TILES = {"cuda": 1024, "cpu": 32}
MAX_GROUPS = 4  # three quarters of the exchange are then hidden, and each further group costs more calls


def head_groups(heads: int, batch: int, queries: int, device: str) -> int:
    """Into how many groups a rank's heads can be cut, such that each still fills the device."""
    tiles_per_head = max(1, batch * -(-queries // TILE))
    fewest_heads = -(-MIN_TILES[device] // tiles_per_head)
    return max(1, min(MAX_GROUPS, heads // fewest_heads))
