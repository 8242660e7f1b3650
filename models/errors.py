"""The errors that callers tell apart. Ray pickles them between processes, so they hold plain values only."""


class Refused(ValueError):
    """The request is invalid. The message says what would be valid, and `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class LoraChanged(Refused):
    """A file of `lora_dir` no longer has the bytes that the request was pinned to."""


class BadLora(ValueError):
    """A LoRA's file cannot be applied. Its catcher names the LoRA, in a `Refused` or a `SetupError`."""


class SetupError(ValueError):
    """The configuration or the checkpoint cannot be served."""


class GenerationError(RuntimeError):
    """A valid request failed in a way that a retry would repeat."""


class OutOfMemory(GenerationError):
    """The work did not fit. A smaller batch might."""


class DeviceFailed(RuntimeError):
    """The GPU, or the link between ranks, is unusable until the process restarts."""


class Stopped(Exception):
    """The caller has gone, so the work ended early."""
