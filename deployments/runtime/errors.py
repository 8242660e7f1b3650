"""The service's own errors. Those of the tensor work are in `models/errors.py`."""

from models.errors import GenerationError, Refused, SetupError


class ApiError(Exception):
    """An error with its HTTP status. `param` and `code` are the fields of OpenAI's error object."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers


class StageFailed(ApiError):
    """A stage cannot load, so no request to its model can run."""

    def __init__(self, reason: str = "/health says why") -> None:
        super().__init__(503, f"a stage of this model cannot start: {reason}", code="stage_failed")


class EngineFailed(GenerationError):
    """An outside VLM engine failed. `down` means that no request can reach its model."""

    def __init__(self, message: str, status: int = 502, *, down: bool = False) -> None:
        super().__init__(message)
        self.status, self.down = status, down


class StageCrashed(RuntimeError):
    """A process died while it worked on the request. Another attempt may succeed."""


class RankGroupLost(StageCrashed):
    """One of a denoiser's ranks died or froze, which ends the whole replica."""


class DiedWhileQueued(Exception):
    """A process died, but not while it worked on this request, so the attempt does not count."""


class UnexpectedStageError(RuntimeError):
    """A stage raised an error of a kind that the service does not know."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(summary(error))


class CallCancelled(UnexpectedStageError):
    """When a client leaves, Ray may cancel the calls to the stages before it cancels the request itself."""


def as_stage_error(error: BaseException) -> Exception:
    """What the caller of a stage sees when the stage raises `error`."""
    known = Refused | SetupError | GenerationError | ApiError | StageCrashed | UnexpectedStageError
    return error if isinstance(error, known) else UnexpectedStageError(error)


def summary(error: BaseException) -> str:
    """The error's type and first line."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}"


def deadline_error(deadline_s: float) -> ApiError:
    message = f"the deadline of {deadline_s:g} s passed; ask for less work, or raise the deadline"
    return ApiError(504, message, code="deadline_exceeded", headers={"X-Should-Retry": "false"})
