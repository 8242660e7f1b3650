"""The `reelserve` command. Its modules import the heavy parts late, so that `--help` is quick."""

import signal
import sys
from collections.abc import Sequence

import typer

from models.errors import SetupError
from reelserve.cli import ask, bench, check, edit, generate, plan, up
from reelserve.cli.console import Exit, Failure, say
from reelserve.files import BadInput

app = typer.Typer(
    help="Video, image and vision-language models on Ray Serve.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    up.up,
    generate.generate,
    edit.edit,
    edit.extend,
    ask.ask,
    plan.plan,
    check.check,
    bench.bench,
):
    app.command()(command)
app.command("bench compare")(bench.compare)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit code. An error is one line on standard error."""
    arguments = list(arguments) or ["--help"]
    if arguments[:2] == ["bench", "compare"]:  # a typer group would read a file's name as a subcommand
        arguments[:2] = ["bench compare"]
    try:
        return app(arguments, prog_name="reelserve", standalone_mode=False) or 0
    except Exception as error:
        if (failure := _as_failure(error)) is None:
            raise
        say(f"error: {' '.join(str(failure).split())}", "red")
        return failure.code


def main() -> None:
    # Treat all three as Ctrl-C, so that clean-up runs. A background job starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))


def _as_failure(error: Exception) -> Failure | None:
    from reelserve.client import ServiceError, Unreachable

    match error:
        case Failure():
            return error
        case typer.TyperException():
            return Failure(error.format_message(), Exit.BAD_INPUT)
        case BadInput() | SetupError():
            return Failure(str(error), Exit.BAD_INPUT)
        case Unreachable():
            return Failure(str(error), Exit.NO_SERVICE)
        case ServiceError(status=401):
            return Failure("the service wants a valid API key; put it in REELSERVE_API_KEY", Exit.BAD_INPUT)
        case ServiceError():
            refused = error.status is not None and 400 <= error.status < 500 and error.status != 429
            return Failure(str(error), Exit.BAD_INPUT if refused else Exit.FAILED)
        case OSError():
            wrong_path = FileNotFoundError | IsADirectoryError | NotADirectoryError | FileExistsError
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            return Failure(message, Exit.BAD_INPUT if isinstance(error, wrong_path) else Exit.FAILED)
    return None
