"""Checks API keys. Jobs and clips are stored under an `owner`, a slow hash of the key, never the key."""

import hashlib
import hmac
import ipaddress
import os

from deployments.runtime.errors import ApiError
from deployments.settings.service import DEFAULT_KEYS_ENV
from models.errors import SetupError

NOBODY = ""  # the owner of everything made while no keys are set


class ApiKeys:
    def __init__(self, variable: str) -> None:
        self._variable = variable
        keys = [os.fsencode(key) for key in os.environ.get(variable, "").replace(",", " ").split()]
        if not keys and variable != DEFAULT_KEYS_ENV:
            raise SetupError(f"api_keys_env: {variable} is empty where the ingress runs; put the keys in it")
        self._owners = [(hashlib.sha256(key).digest(), owner_of(key)) for key in keys]
        self.required = bool(keys)

    def owner(self, authorization: str) -> str:
        """The owner of the key in this `Authorization` header. Raises 401 for a wrong key."""
        if not self._owners:
            return NOBODY
        scheme, _, key = authorization.partition(" ")
        sent = hashlib.sha256(key.strip().encode("latin-1")).digest()  # hashed, so timing hides the length
        matches = [owner for digest, owner in self._owners if hmac.compare_digest(digest, sent)]
        if scheme.lower() == "bearer" and matches:
            return matches[0]
        raise ApiError(
            401,
            f"the API key is {'wrong' if authorization else 'missing'}; send Authorization: Bearer KEY",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    def warning(self, host: str | None) -> str | None:
        """A warning if the service has no keys and `host` is reachable from other machines."""
        if self._owners or host is None or _is_loopback(host):
            return None
        return (
            f"NO API KEYS: this service listens on {host}, so anyone who can reach it can use it and read "
            f"every result. Put keys in {self._variable}, or set http_options.host to 127.0.0.1"
        )


def owner_of(key: bytes) -> str:
    """The result is stored with jobs and clips, so this function must never change."""
    return hashlib.pbkdf2_hmac("sha256", key, b"reelserve owner", 50_000, 16).hex()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
