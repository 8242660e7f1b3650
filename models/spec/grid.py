"""The widths, heights and frame counts that a model accepts."""

from dataclasses import dataclass

from models.errors import Refused


@dataclass(frozen=True)
class Range:
    """The values `first`, `first + step`, ... up to `last`."""

    first: int
    step: int
    last: int

    @property
    def values(self) -> range:
        return range(self.first, self.last + 1, self.step)

    def neighbours(self, value: float) -> list[int]:
        """The valid values on either side of `value`, the nearer first."""
        below = int((value - self.first) // self.step)
        indices = {min(max(i, 0), len(self.values) - 1) for i in (below, below + 1)}
        return sorted((self.values[i] for i in indices), key=lambda v: (abs(v - value), -v))

    def describe(self) -> str:
        if len(self.values) == 1:
            return str(self.first)
        offset = self.first % self.step
        rule = f"{self.step}k+{offset}" if offset else f"a multiple of {self.step}"
        return f"{rule} from {self.first} to {self.values[-1]}"


@dataclass(frozen=True)
class Grid:
    width: Range
    height: Range
    num_frames: Range = Range(1, 1, 1)

    def nearest(self, **wanted: float) -> dict[str, int]:
        """The valid value nearest to each of `width`, `height` and `num_frames` that is given."""
        return {name: getattr(self, name).neighbours(value)[0] for name, value in wanted.items()}

    def check(self, width: int, height: int, num_frames: int) -> None:
        faults = {}
        for name, value in {"width": width, "height": height, "num_frames": num_frames}.items():
            valid: Range = getattr(self, name)
            if value not in valid.values:
                nearest = " or ".join(map(str, sorted(valid.neighbours(value))))
                faults[name] = f"{name} must be {valid.describe()}, not {value}; nearest valid: {nearest}"
        if faults:
            raise Refused(". ".join(faults.values()), next(iter(faults)))


def multiples(step: int, last: int = 4096) -> Range:
    return Range(step, step, last)
