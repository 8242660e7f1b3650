"""The entries of `cors_origins` and `allowed_hosts`, brought into the form in which browsers send them."""

import re
from typing import Annotated

from pydantic import AfterValidator

_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://({_NAME}|\[[0-9a-f:]+\])(?::([0-9]{{1,5}}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def _origin(value: str) -> str:
    if value == "*":
        return value
    match = _ORIGIN.fullmatch(value.lower())
    if not match or not 0 < int(match[3] or 1) < 65536:
        raise ValueError(
            f"{value[:100]!r} is not an origin; write SCHEME://HOST or SCHEME://HOST:PORT in ASCII, "
            "such as https://app.example.com, or * alone for every site"
        )
    scheme, host, port = match.groups()
    implied = port is None or int(port) == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}" if implied else f"{scheme}://{host}:{int(port)}"


def _host_name(value: str) -> str:
    name = value.lower().removesuffix(".")
    if not re.fullmatch(rf"\*|(?:\*\.)?{_NAME}", name):
        raise ValueError(
            f"{value[:100]!r} is not a host name; write it in ASCII without a scheme or port, such as "
            "studio.example.com or *.example.com, or * alone for every name. IP addresses need no entry"
        )
    return name


Origin = Annotated[str, AfterValidator(_origin)]
HostName = Annotated[str, AfterValidator(_host_name)]
