"""Fetches the file that a request names by URL.

Private addresses and local paths are refused unless configured, to prevent request forgery (SSRF).
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from deployments.media.inline import decode_inline
from deployments.settings.vlm import MediaSettings
from models.errors import Refused

Resolver = Callable[[str], Awaitable[list[str]]]

NEXT_ADDRESS_AFTER_S = 2  # a host's IPv6 address often drops packets, while its IPv4 one works
_NAT64 = ip_network("64:ff9b::/96")


async def _system_resolver(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


class MediaFetcher:
    def __init__(self, settings: MediaSettings, resolve: Resolver = _system_resolver) -> None:
        self._settings, self._resolve = settings, resolve
        self._tls = httpx.create_ssl_context()

    async def read(self, url: str) -> bytes:
        start = url[:16].lstrip().lower()
        if start.startswith("data:"):
            data = await asyncio.to_thread(decode_inline, url)
            self._check_size(len(data))
            return data
        if start.startswith(("http://", "https://")):
            return await self._download(url.strip())
        if start.startswith(("file:", "/")) and self._settings.local_folders:
            return await asyncio.to_thread(self._read_file, url)
        raise Refused(
            "send a data URL (data:TYPE;base64,DATA) or an http(s) URL; "
            "local paths are not allowed unless they are under media.local_folders in the configuration"
        )

    def most_bytes(self, url: str) -> int:
        """The largest file that `read` could fetch. A data URL is in memory already."""
        return 0 if url[:16].lstrip().lower().startswith("data:") else self._settings.max_bytes

    def allows(self, address: IPv4Address | IPv6Address) -> bool:
        if isinstance(address, IPv6Address):  # judge an IPv4 address that is embedded in IPv6 as IPv4
            nat64 = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
            address = address.ipv4_mapped or address.sixtofour or nat64 or address
        special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
        listed = any(address in network for network in self._settings.private_networks)
        return listed or (address.is_global and not special)

    async def allowed_addresses(self, url: httpx.URL) -> list[str]:
        """The addresses of the URL's host. It is refused unless all of them are allowed."""
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
            raise Refused(
                "the URL, and any it redirects to, must be http or https, with a valid host and port"
            )
        addresses = await self._resolve(url.raw_host.decode())
        if not all(self.allows(ip_address(address)) for address in addresses):
            raise Refused(
                f"{url.host} is a private address, which is not allowed "
                "unless it is in media.private_networks in the configuration"
            )
        return addresses

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        """The response, with its body unread. It follows no redirect, and the caller limits its time.

        It connects to a checked address itself: a second DNS look-up, or a proxy, could reach another.
        """
        addresses = await self.allowed_addresses(url)
        async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as client:

            async def send_to(address: str, connect_s: float | None = None) -> httpx.Response:
                request = client.build_request(
                    method,
                    url.copy_with(host=address),
                    content=body,
                    headers={"Host": url.netloc.decode(), "User-Agent": "reelserve", **headers},
                    timeout=httpx.Timeout(None, connect=connect_s),
                    extensions={"sni_hostname": url.raw_host.decode()},
                )
                return await client.send(request, stream=True)

            for address in addresses[:-1]:
                with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    response = await send_to(address, NEXT_ADDRESS_AFTER_S)
                    break
            else:
                response = await send_to(addresses[-1])
            async with contextlib.aclosing(response):
                yield response

    async def _download(self, url: str) -> bytes:
        settings = self._settings
        try:
            async with asyncio.timeout(settings.timeout_s):
                target = httpx.URL(url)
                for _ in range(settings.max_redirects + 1):
                    result = await self._get(target)
                    if isinstance(result, bytes):
                        return result
                    target = result
        except TimeoutError:
            raise Refused(f"the download timed out; the limit is {settings.timeout_s:g} seconds") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise Refused(f"the URL could not be fetched: {error or type(error).__name__}") from None
        raise Refused(f"the URL redirects more than {settings.max_redirects} times")

    async def _get(self, url: httpx.URL) -> bytes | httpx.URL:
        """Return the response body, or the target of a redirect."""
        async with self.request("GET", url, {"Accept-Encoding": "identity"}) as response:
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            if response.status_code != httpx.codes.OK:
                raise Refused(f"the URL could not be fetched: its server answered {response.status_code}")
            self._check_size(int(response.headers.get("content-length", 0)))
            body = bytearray()
            async for chunk in response.aiter_raw():  # not decompressed, so the size limit holds
                body += chunk
                self._check_size(len(body))
            return bytes(body)

    def _read_file(self, url: str) -> bytes:
        try:
            path = Path(url if url.startswith("/") else unquote(urlsplit(url).path)).resolve()
            folders = (Path(folder).resolve() for folder in self._settings.local_folders)
            if not any(path.is_relative_to(folder) for folder in folders):
                raise Refused("the local path is not allowed: it is not under media.local_folders")
            if not path.is_file():
                raise Refused("there is no file at that local path")
            self._check_size(path.stat().st_size)
            return path.read_bytes()
        except Refused:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise Refused(f"the local path cannot be read: {error}") from None

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_bytes:
            raise Refused(f"the file is too large; the limit is {self._settings.max_bytes:,} bytes")
