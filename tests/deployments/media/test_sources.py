"""Only the server below is ever contacted: every name resolves through the test's own table."""

import asyncio
import contextlib
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest

from deployments.media.sources import MediaFetcher
from deployments.settings.vlm import MediaSettings
from models.errors import Refused

ALLOWED = {"private_networks": ["127.0.0.1"]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["Host"])
        name, _, value = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(name, 200))
        self.send_header("Location", value or "/loop")
        if name == "declared":
            self.send_header("Content-Length", value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for _ in range(int(value) if name == "slow" else 1):
                self.wfile.write(b"x" * 100)
                time.sleep(0.05 * (name == "slow"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.host = [], f"media.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def resolve(host):
    table = {
        "media.test": ["127.0.0.1"],
        "other.test": ["127.0.0.2"],
        "both.test": ["127.0.0.1", "127.0.0.2"],
        "second.test": ["127.0.0.2", "127.0.0.1"],
    }
    if host not in table:
        raise OSError("unknown name")
    return table[host]


def read(url, **settings):
    return asyncio.run(MediaFetcher(MediaSettings(**settings), resolve).read(url))


def test_a_private_address_is_never_contacted_by_default(server):
    with pytest.raises(Refused, match="private address"):
        read(f"http://{server.host}/file")
    assert server.seen == []


def test_an_allowed_address_is_fetched_under_its_name_through_redirects(server):
    assert read(f"http://{server.host}/to?/file", **ALLOWED) == b"x" * 100
    assert server.seen == [server.host] * 2


def test_an_address_that_never_answers_gives_way_to_the_next(server):
    silent = ("127.0.0.2", server.server_port)
    # With its backlog full, a listener drops further attempts to connect.
    with socket.create_server(silent, backlog=0), socket.create_connection(silent):
        url = f"http://second.test:{server.server_port}/file"
        assert read(url, private_networks=["127.0.0.0/30"]) == b"x" * 100


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("to?http://other.test:PORT/file", {}, "private address"),
        ("to?http://both.test:PORT/file", {}, "private address"),
        ("to?file:///picture.png", {}, "http or https"),
        ("to?http://unknown.test/", {}, "unknown name"),
        ("loop", {"max_redirects": 2}, "more than 2 times"),
        ("missing", {}, "404"),
        ("file", {"max_bytes": 99}, "limit is 99 bytes"),
        ("declared?5000", {"max_bytes": 1000}, "limit is 1,000 bytes"),
        ("declared?5000", {}, "could not be fetched"),
        ("slow?200", {"timeout_s": 0.3}, "limit is 0.3 seconds"),
    ],
)
def test_limits(server, path, settings, message):
    with pytest.raises(Refused, match=message):
        read(f"http://{server.host}/{path}".replace("PORT", str(server.server_port)), **ALLOWED, **settings)


def test_which_addresses_count_as_public():
    allows = MediaFetcher(MediaSettings(), resolve).allows  # arithmetic only
    private = "127.0.0.1 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 "
    private += "::1 :: fe80::1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: ::10.0.0.1"
    assert [address for address in private.split() if allows(ip_address(address))] == []
    assert all(allows(ip_address(address)) for address in ("11.0.0.1", "2600::1", "64:ff9b::11.0.0.1"))


@pytest.mark.parametrize(
    "url", ["", "ftp://media.test/a", "http://", "http://media.test:99999/", "http://[", "a.png"]
)
def test_other_urls_are_refused(url):
    with pytest.raises(Refused, match="URL"):
        read(url)


def test_local_paths_are_read_only_from_listed_folders(tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    (allowed / "a b").write_bytes(b"open")
    (tmp_path / "allowed-not").write_bytes(b"closed")
    (allowed / "link").symlink_to(tmp_path / "allowed-not")
    for url in (str(allowed / "a b"), (allowed / "a b").as_uri()):
        assert read(url, local_folders=[str(allowed)]) == b"open"
        with pytest.raises(Refused, match="not allowed"):
            read(url)
    for path in (allowed / "link", allowed / "../allowed-not", tmp_path / "allowed-not", tmp_path / "absent"):
        with pytest.raises(Refused, match="not allowed"):
            read(str(path), local_folders=[str(allowed)])
