"""Checks one model or VLM. A failure is recorded, not raised, so that the other models are still checked."""

import contextlib
import copy
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import diffusers
import huggingface_hub.utils as hub
import transformers

from models.check.cases import ModelCase, VlmCase
from models.check.compare import check_model
from models.check.random_weights import write_checkpoint
from models.check.report import ModelResult, describe_error
from models.check.vlm import check_vlm
from models.errors import SetupError
from models.loading.checkpoint import Checkpoint
from models.loading.options import DTYPES


def check_case(
    case: ModelCase | VlmCase, *, random_weights: bool = False, log: Callable[[str], None] = lambda _: None
) -> ModelResult:
    """`log` receives progress messages. Random weights are written to a temporary folder."""
    result = ModelResult(case.name, {"weights": "random" if random_weights else None})
    try:
        with tempfile.TemporaryDirectory(prefix="reelserve-check-") as folder, _quiet():
            if random_weights:
                log(f"{case.name}: writing random weights")
                try:
                    case = _with_random_weights(case, Path(folder))
                except SetupError as error:
                    optional = isinstance(case, VlmCase) and case.optional
                    (result.warnings if optional else result.failures).append(
                        f"not run: {describe_error(error)}"
                    )
                    return result
            if isinstance(case, VlmCase):
                log(f"{case.name}: asking about a picture")
                check_vlm(case, result)
            else:
                result.notes += case.notes
                check_model(case, result, log)
    except Exception as error:
        result.failures.append(describe_error(error))
    return result


def _with_random_weights(case: ModelCase | VlmCase, folder: Path) -> ModelCase | VlmCase:
    if isinstance(case, VlmCase):
        write_checkpoint(case.source, folder, case.dtype if case.dtype in DTYPES else "bf16", case.revision)
        return replace(case, source=str(folder), revision=None)
    if case.options.components:
        raise SetupError(
            "--random-weights cannot stand in for the files under `components`; remove one of them"
        )
    if case.family.checkpoint.bundled or case.family.checkpoint.subfolder:
        raise SetupError("--random-weights needs a folder or a whole repository as `source`; remove it")
    family = copy.copy(case.family)
    write_checkpoint(family.checkpoint.source, folder, case.options.dtype, family.checkpoint.revision)
    family.checkpoint = Checkpoint(str(folder))
    return replace(case, family=family)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps standard output for the report, and hides progress bars except those of downloads."""
    downloads_shown = not hub.are_progress_bars_disabled()
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()  # this also disables the hub's bars
    if downloads_shown:
        hub.enable_progress_bars()
    with contextlib.redirect_stdout(sys.stderr):
        yield
