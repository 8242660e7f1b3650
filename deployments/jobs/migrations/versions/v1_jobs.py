"""Jobs and their input pictures."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    op.create_table(
        "reelserve_jobs",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("format", sa.Integer, nullable=False),
        sa.Column("owner", sa.String(64), nullable=False),
        sa.Column("idempotency_key", sa.String(64)),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("completed_at", sa.Double),
        sa.Column("expires_at", sa.Double),
        sa.Column("holder", sa.String(64)),
        sa.Column("lease_until", sa.Double, nullable=False),
        sa.Column("starts", sa.Integer, nullable=False),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("state", sa.JSON, nullable=False),
        sa.Column("result", sa.JSON, nullable=False),
        sa.UniqueConstraint("owner", "idempotency_key", name="reelserve_jobs_idempotency"),
    )
    op.create_index("reelserve_jobs_owner", "reelserve_jobs", ["owner", "id"])
    op.create_index("reelserve_jobs_status", "reelserve_jobs", ["status"])
    op.create_index("reelserve_jobs_expiry", "reelserve_jobs", ["expires_at"])
    op.create_table(
        "reelserve_pictures",
        sa.Column("job", sa.String(64), primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
