"""Marks that a run's `spec` has `alpha`, `use_rslora` and `target_modules`.

No table changes, and an older row reads with their defaults. Earlier releases fail on those keys,
and the new revision makes them refuse the database at start-up instead.
"""

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    pass
