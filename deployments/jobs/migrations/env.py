"""Alembic runs this, on the connection that `database.py` hands it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="reelserve_version")
with context.begin_transaction():
    context.run_migrations()
