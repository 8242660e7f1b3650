"""Remembers which tenant each key was in, so that the tenant keeps what the key made as a plain key."""

import sqlalchemy as sa

from deployments.jobs.database import insert_into
from deployments.tenants.tenant import Tenants

key_owners = sa.table("reelserve_key_owners", sa.column("owner"), sa.column("tenant"))


def remember_keys(engine: sa.Engine, tenants: Tenants) -> None:
    """At start-up: stores today's keys' owners, and gives each tenant those of its retired keys."""
    today = {owner: tenant.owner for tenant in tenants.all for owner in tenant.key_owners}
    plain = [tenant.owner for tenant in tenants.all if tenant.name is None]
    with engine.begin() as connection:
        for owner, tenant in sorted(today.items()):  # sorted, so that two replicas cannot deadlock
            row = insert_into(key_owners, connection).values(owner=owner, tenant=tenant)
            connection.execute(row.on_conflict_do_update(index_elements=["owner"], set_={"tenant": tenant}))
        connection.execute(key_owners.delete().where(key_owners.c.owner.in_(plain)))
        tenants.adopt({row.owner: row.tenant for row in connection.execute(key_owners.select())})
