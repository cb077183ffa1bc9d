"""What outlives the process: a database of sessions, runs and checkpoints, and the checkpoints' files."""

from tinsmith.store.store import Checkpoint, Store

__all__ = ["Checkpoint", "Store"]
