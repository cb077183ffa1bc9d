"""What outlives the process: a database of sessions, runs and checkpoints, and the checkpoints' files."""

from tinsmith.store.catalog import Checkpoint
from tinsmith.store.store import Store

__all__ = ["Checkpoint", "Store"]
