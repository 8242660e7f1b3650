"""`reelserve.Pipeline`: the service's stages in the caller's process, without Ray or HTTP."""

from reelserve.pipeline.output import PipelineOutput
from reelserve.pipeline.pipeline import Pipeline

__all__ = ["Pipeline", "PipelineOutput"]
