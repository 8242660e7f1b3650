"""A request's input pictures and videos with their pixels, as a family receives them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image

from models.spec import Spec
from models.spec.tasks import Condition, Role


@dataclass(frozen=True)
class Media:
    """A picture, or a video's frames. A mask has mode "L" and is white where it is repainted; others are RGB.

    A video has the request's size. A picture may have any size, and the family resizes it.
    """

    role: Role
    frames: Sequence[Image]
    frame: int = 0
    strength: float = 1.0

    @property
    def condition(self) -> Condition:
        return Condition(self.role, self.frame, self.strength, *self.frames[0].size, len(self.frames))


class Inputs:
    """The media of one request, in the order of its spec's `conditions`."""

    def __init__(self, *media: Media) -> None:
        self._media = media

    @classmethod
    def of(cls, given: "Inputs | Image") -> "Inputs":
        """A picture alone is the request's `image`."""
        return given if isinstance(given, Inputs) else cls(Media("image", [given]))

    def __iter__(self) -> Iterator[Media]:
        return iter(self._media)

    def frames(self, role: Role) -> list[Image]:
        """The frames of that video, or all pictures of that role. Empty if the request has none."""
        return [frame for media in self._media if media.role == role for frame in media.frames]

    def picture(self, role: Role) -> Image | None:
        return next(iter(self.frames(role)), None)

    def described_in(self, spec: Spec) -> Spec:
        """`spec` with the `conditions` of these inputs."""
        return replace(spec, conditions=tuple(media.condition for media in self._media))
