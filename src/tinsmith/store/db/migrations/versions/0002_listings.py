"""Records samplers, how sessions ended, when runs were last used, and checkpoints' flags."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("finish_reason", sa.String))
    op.add_column("sessions", sa.Column("finish_detail", sa.String))
    op.add_column("runs", sa.Column("last_request_at", sa.Double))
    op.create_index("ix_runs_session_id", "runs", ["session_id"])
    op.add_column(
        "checkpoints", sa.Column("public", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column(
        "checkpoints", sa.Column("encrypted", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_table(
        "samplers",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column(
            "session_id", sa.String, sa.ForeignKey("sessions.id"), nullable=False, index=True
        ),
        sa.Column("base_model", sa.String, nullable=False),
        sa.Column("path", sa.String),
        sa.Column("created_at", sa.Double, nullable=False),
    )
