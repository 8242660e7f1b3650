"""Checks API keys, and finds their tenant.

Results are stored under an `owner`: a hash of a tenant's name, or a slow hash of a plain key, never the key.
"""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Mapping

from deployments.runtime.errors import ApiError
from deployments.scheduling.ticket import Priority
from deployments.settings.service import DEFAULT_KEYS_ENV
from deployments.settings.tenant import TenantSettings
from deployments.tenants.tenant import EVERYONE, Tenant, Tenants
from models.errors import SetupError


class ApiKeys:
    """`variable` holds the plain keys. Each is a tenant of its own, unless a named tenant has it too."""

    def __init__(self, variable: str, named: Mapping[str, TenantSettings] | None = None) -> None:
        self._variable, named = variable, named or {}
        names = _tenant_names(named)
        if not (plain := _keys_in(variable)) and variable != DEFAULT_KEYS_ENV:
            raise SetupError(f"api_keys_env: {variable} is empty where the ingress runs; put the keys in it")
        plain -= names.keys()
        count = len(plain) + len(named)
        highest: Priority = "high" if count == 1 else "normal"  # a lone key can overtake only itself
        by_key = {key: Tenant(owner_of(key), max_priority=highest, one_of=count) for key in plain}
        for name, settings in named.items():
            keys = [key for key in names if names[key] == name]
            limits = settings.model_dump(exclude={"keys_env"})
            owners = set(map(owner_of, keys))
            tenant = Tenant(owner_of_tenant(name), name, **limits, one_of=count, key_owners=owners)
            by_key |= dict.fromkeys(keys, tenant)
        self._digests = [(hashlib.sha256(key).digest(), tenant) for key, tenant in by_key.items()]
        self.tenants = Tenants(set(by_key.values()) or [EVERYONE])
        self.required = bool(by_key)

    def tenant(self, authorization: str) -> Tenant:
        """The tenant of the key in this `Authorization` header. Raises 401 for a wrong key."""
        if not self.required:
            return EVERYONE
        scheme, _, key = authorization.partition(" ")
        sent = hashlib.sha256(key.strip().encode("latin-1")).digest()  # hashed, so timing hides the length
        matches = [tenant for digest, tenant in self._digests if hmac.compare_digest(digest, sent)]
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
        if self.required or host is None or _is_loopback(host):
            return None
        return (
            f"NO API KEYS: this service listens on {host}, so anyone who can reach it can use it and read "
            f"every result. Put keys in {self._variable}, or set http_options.host to 127.0.0.1"
        )


def owner_of(key: bytes) -> str:
    """The result is stored with jobs and clips, so this function must never change."""
    return hashlib.pbkdf2_hmac("sha256", key, b"reelserve owner", 50_000, 16).hex()


def owner_of_tenant(name: str) -> str:
    """It is stored too, and is part of file names. It can never equal a key's owner."""
    return f"tenant-{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _keys_in(variable: str) -> set[bytes]:
    return {os.fsencode(key) for key in os.environ.get(variable, "").replace(",", " ").split()}


def _tenant_names(named: Mapping[str, TenantSettings]) -> dict[bytes, str]:
    """The name of each key's tenant."""
    names: dict[bytes, str] = {}
    for name, settings in named.items():
        if not (keys := _keys_in(settings.keys_env)):
            raise SetupError(
                f"tenants.{name}.keys_env: {settings.keys_env} is empty where the ingress runs; "
                "put the tenant's keys in it"
            )
        for key in keys:
            if (other := names.setdefault(key, name)) != name:
                raise SetupError(
                    f"tenants: {other} and {name} have a key in common, in {named[other].keys_env} and "
                    f"{settings.keys_env}; give each tenant keys of its own"
                )
    return names


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
