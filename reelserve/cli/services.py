"""Connects a command to a running service, or starts a private one for it."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reelserve.cli.console import Exit, Failure, say
from reelserve.cli.loading import Loading
from reelserve.files import BadInput

if TYPE_CHECKING:
    from reelserve.client import Client
    from reelserve.launch import Service

Url = Annotated[
    str | None, typer.Option(help="The service. Default: $REELSERVE_URL, else http://127.0.0.1:8000.")
]
Private = Annotated[bool, typer.Option("--private", help="Start a service for this command alone.")]
ConfigFile = Annotated[Path | None, typer.Option(help="That private service's config; implies --private.")]


@contextlib.contextmanager
def connected(
    url: str | None, private: bool, config: Path | None, *, vlm_only: bool = False
) -> Iterator[Client]:
    """A client of the running service, or of a private one if none answers at the default address.

    A service that the user named must answer, because a private one might serve another model.
    """
    from reelserve.client import Client, ServiceError
    from reelserve.client.transport import URL_VARIABLE

    if not wants_private(url, private, config):
        with Client(url) as client:
            try:
                health = client.health()
            except ServiceError:
                if url or os.environ.get(URL_VARIABLE):
                    raise
                say(f"No service answers at {client.transport.url}; `reelserve up` would keep one running.")
            else:
                if not vlm_only:
                    _wait_for(client, health)
                yield client
                return
    with private_service(config, vlm_only=vlm_only) as client:
        yield client


def wants_private(url: str | None, private: bool, config: Path | None) -> bool:
    if url and (private or config):
        raise BadInput("--url names a running service, while --private and --config start one; give either")
    return private or config is not None


@contextlib.contextmanager
def private_service(path: Path | None, *, vlm_only: bool = False) -> Iterator[Client]:
    from reelserve.client import Client
    from reelserve.config import application, private_config, read_config, settings_of
    from reelserve.launch import Service

    config, key = read_config(path), secrets.token_hex(16)  # the key keeps other local users out
    with tempfile.TemporaryDirectory(prefix="reelserve-") as data_dir:
        config = private_config(config, Path(data_dir))
        if vlm_only and path is None:  # `auto` might download a video model that nobody asked for
            on_cpu = {"text_encoder": 0, "denoiser": 0, "vae_decoder": 0}
            application(config)["args"]["models"] = [{"source": "demo", "gpus": on_cpu}]
        service = Service(config, {settings_of(config).api_keys_env: key})
        say("Starting a private service.")
        with started(service), Client(service.url, key) as client:
            yield client


@contextlib.contextmanager
def started(service: Service) -> Iterator[dict[str, Any]]:
    """Yields the answer of /health. However the block ends, no process is left."""
    from reelserve.launch import StartupError

    service.start()
    try:
        with Loading() as loading:
            health = service.wait_until_healthy(float("inf"), loading.update)
        for model in health["models"]:
            if model["reason"]:
                say(f"{model['reason']}.")
        yield health
    except StartupError as error:
        with tempfile.NamedTemporaryFile("w", prefix="reelserve-", suffix=".log", delete=False) as kept:
            kept.write(service.log())
        raise Failure(f"{error.cause} (log: {kept.name})", Exit.NO_SERVICE) from None
    finally:
        with _uninterrupted():
            service.stop()


def _wait_for(client: Client, health: dict[str, Any]) -> None:
    """Waits while stages load. A failed stage is not an error here, since it may be another model's."""
    if health["status"] == "loading":
        with Loading() as loading:
            while health["status"] == "loading":
                loading.update(health)
                time.sleep(0.5)
                health = client.health()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = [signal.signal(number, signal.SIG_IGN) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
