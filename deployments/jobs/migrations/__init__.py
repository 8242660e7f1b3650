"""The database's history, for Alembic. A released migration never changes."""
