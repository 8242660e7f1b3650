"""Finds free ports for servers that bind them later. `.ci/services` runs this with no packages installed."""

import contextlib
import itertools
import random
import socket

# Ray takes half a minute to start, and opens many sockets meanwhile. A port that the kernel chose could
# go to one of those, so these lie below its range (from 32768) and above that of Ray's workers.
PORTS = range(20_000, 30_000)
_given: set[int] = set()


def free_port() -> int:
    """A port that is free on loopback, and that this process has not been given before."""
    start = random.SystemRandom().randrange(len(PORTS))  # so that two launchers rarely collide
    for port in itertools.chain(PORTS[start:], PORTS[:start]):
        if port not in _given:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given.add(port)
                return port
    raise OSError(f"no port from {PORTS[0]} to {PORTS[-1]} is free on 127.0.0.1")
