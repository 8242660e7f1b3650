import socket

import pytest

from reelserve import ports


def test_a_port_is_not_one_that_the_kernel_or_ray_hands_out_meanwhile():
    given = [ports.free_port() for _ in range(500)]
    assert len(set(given)) == 500
    assert min(given) > 19_999 and max(given) < 32_768


def test_a_taken_port_is_passed_over(monkeypatch):
    taken, free = ports.free_port(), ports.free_port()
    monkeypatch.setattr(ports, "PORTS", [taken, free])
    monkeypatch.setattr(ports, "_given", set())
    with socket.create_server(("127.0.0.1", taken)):
        assert ports.free_port() == free
        with pytest.raises(OSError, match="no port from"):
            ports.free_port()
