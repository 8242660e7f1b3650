"""Imported first by each Ray worker on a loopback cluster.

Every Serve replica opens a gRPC port on all interfaces, and Ray has no setting for that address.
"""

from typing import Any

from ray._common import tls_utils

_add_port = tls_utils.add_port_to_grpc_server


def _add_loopback_port(server: Any, address: str) -> int:
    return _add_port(server, "127.0.0.1:0" if address == "[::]:0" else address)


tls_utils.add_port_to_grpc_server = _add_loopback_port
