"""Each Ray worker on a loopback cluster imports this first, so that its replica listens on loopback only."""

from deployments.runtime.ray_private import bind_replica_ports_to_loopback

bind_replica_ports_to_loopback()
