"""The keys that tenants have had, their usage, and the secret behind signed URLs."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "2", "1"


def upgrade() -> None:
    op.create_table(
        "reelserve_key_owners",
        sa.Column("owner", sa.String(64), primary_key=True),
        sa.Column("tenant", sa.String(64), nullable=False),
    )
    op.create_table(
        "reelserve_usage",
        sa.Column("owner", sa.String(64), primary_key=True),
        sa.Column("day", sa.String(10), primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("unit", sa.String(16), primary_key=True),
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("writer", sa.String(64), primary_key=True),
        sa.Column("batch", sa.BigInteger, nullable=False),
        sa.Column("amount", sa.Double, nullable=False),
    )
    op.create_table(
        "reelserve_secrets",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("value", sa.String(128), nullable=False),
    )
