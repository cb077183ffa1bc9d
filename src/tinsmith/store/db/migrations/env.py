"""Alembic's entry point. The `migrate` function in `database.py` supplies the connection."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
with context.begin_transaction():
    context.run_migrations()
