"""The client's HTTP layer. Every failure becomes a `ServiceError` or an `Unreachable`."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import httpx

from reelserve.files import BadInput

DEFAULT_URL = "http://127.0.0.1:8000"
URL_VARIABLE, KEY_VARIABLE = "REELSERVE_URL", "REELSERVE_API_KEY"
CONNECT_TIMEOUT_S = 10


class ServiceError(Exception):
    """The service refused or failed. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.status, self.retry_after_s = status, retry_after_s


class Unreachable(ServiceError):
    """No answer came, or it broke off."""


class Transport:
    def __init__(self, url: str | None, api_key: str | None, timeout_s: float | None) -> None:
        self.url = (url or os.environ.get(URL_VARIABLE) or DEFAULT_URL).rstrip("/")
        self.key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise BadInput("the API key must be one line of ASCII characters")
        try:
            self.address = httpx.URL(self.url)
        except httpx.InvalidURL:
            self.address = httpx.URL()
        if self.address.scheme not in ("http", "https") or not self.address.host or self.address.query:
            raise BadInput(f"the service's URL must be like {DEFAULT_URL}, not {self.url!r}")
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            timeout=httpx.Timeout(timeout_s, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            verify=self.address.scheme == "https",  # loading the certificates takes a while
            trust_env=self.address.host not in ("127.0.0.1", "localhost", "::1"),  # no proxy for these
        )

    @contextlib.contextmanager
    def stream(
        self, method: str, path: str | httpx.URL, body: Any = None, *, checked: bool = True, **options: Any
    ) -> Iterator[httpx.Response]:
        if body is not None:
            options["content"] = json.dumps(body).encode()  # as ASCII, so that any string can be sent
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        try:
            with self.http.stream(method, path, **options) as answer:
                if checked and not answer.is_success:
                    raise _refusal(answer)
                yield answer
        except httpx.RequestError as error:
            shown = self.address.copy_with(userinfo=b"")
            raise Unreachable(f"no answer from {shown}: {str(error) or type(error).__name__}") from error

    def json(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        with self.stream(method, path, body, **options) as answer:
            try:
                return json.loads(answer.read())
            except ValueError:
                raise ServiceError(f"{path} did not answer with JSON; is this a reelserve service?") from None

    def events(self, method: str, path: str, body: Any = None) -> Iterator[str]:
        """The data of each server-sent event."""
        with self.stream(method, path, body) as answer:
            yield from (line[5:].strip() for line in answer.iter_lines() if line.startswith("data:"))


def _refusal(answer: httpx.Response) -> ServiceError:
    text = b""
    for chunk in answer.iter_bytes():
        if len(text := text + chunk) > 2**16:
            break
    try:
        error = json.loads(text)["error"]
        message = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        message = f"HTTP {answer.status_code} {answer.reason_phrase}: {text[:200].decode(errors='replace')}"
    wait = answer.headers.get("Retry-After", "")
    return ServiceError(message, answer.status_code, float(wait) if wait.isdecimal() else 1)
