"""Gives each session an owner. Sessions from before there were keys belong to `local`."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("owner", sa.String, nullable=False, server_default="local"))
    op.create_index("ix_sessions_owner", "sessions", ["owner"])
