"""What `Pipeline.generate` returns: the file, its frames and its report."""

import base64
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from deployments.generation.writers import OutputFile
from reelserve.client import Output, Report
from reelserve.files import FORMATS, BadInput


@dataclass(frozen=True)
class PipelineOutput(Output):
    """The client's `Output`, with what is at hand only in the process that made it."""

    # uint8 [frames, height, width, 3] as the VAE decoded them, before resizing and compression.
    # An extension has only its new frames here.
    frames: np.ndarray = field(repr=False, compare=False)
    step_dump: bytes | None = field(repr=False)  # safetensors, if the request had `step_dump`

    @classmethod
    def read(cls, file: OutputFile, started: float, is_clip: bool) -> Self:
        assert file.frames is not None
        report = Report.of(file.report.body(started))
        dump = file.step_dump.read_bytes() if file.step_dump else None
        return cls(
            file.path.read_bytes(), report, file.frames, dump, format=file.path.suffix[1:], is_clip=is_clip
        )

    def last_frame(self) -> "PipelineOutput":
        """A clip's last frame as a PNG: the one in its file, as the service gives it for a job."""
        still = super().last_frame()
        frames = np.array(Image.open(io.BytesIO(still.data)).convert("RGB"))[None]
        return PipelineOutput(still.data, still.report, frames, None, format="png", is_clip=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes `data` atomically. It does not convert, so it refuses the ending of another format."""
        if FORMATS.get(Path(path).suffix[1:].lower(), self.format) != self.format:
            raise BadInput(
                f"this result is {self.format}, so it cannot be saved as {path}; "
                "change the ending, or pass output_format to generate"
            )
        return super().save(Path(path).expanduser())

    def _repr_html_(self) -> str:
        """Shows the result in a notebook."""
        data = base64.b64encode(self.data).decode()
        if self.format in ("mp4", "webm"):
            return f'<video controls loop src="data:video/{self.format};base64,{data}"></video>'
        return f'<img src="data:image/{self.format};base64,{data}">'
