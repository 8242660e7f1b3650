"""A job makes clips or images."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "4", "3"


def upgrade() -> None:
    op.add_column("reelserve_jobs", sa.Column("kind", sa.String(16), nullable=False, server_default="clip"))
