"""A limit that running out of memory lowers for a while. Torch-free, so the ingress can use it."""

from time import monotonic

FIRST_HOLD_S, LONGEST_HOLD_S = 30.0, 600.0


class RecoveringLimit:
    """The shortage may be a neighbour's and pass, so the configured value is tried again later.

    Each try that fails wastes a batch, so the wait doubles for as long as the shortage keeps coming back.
    """

    def __init__(self, configured: int) -> None:
        self._configured = self._lowered = configured
        self._hold_s, self._until = FIRST_HOLD_S, float("-inf")

    @property
    def value(self) -> int:
        return self._lowered if monotonic() < self._until else self._configured

    def lower_to(self, value: int) -> None:
        self._lowered, now = min(value, self.value), monotonic()
        if now >= self._until:
            came_back = now < self._until + LONGEST_HOLD_S
            self._hold_s = min(2 * self._hold_s, LONGEST_HOLD_S) if came_back else FIRST_HOLD_S
        self._until = now + self._hold_s
