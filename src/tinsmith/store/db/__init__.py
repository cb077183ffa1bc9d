"""The database of sessions, training runs, samplers and checkpoints, on SQLite or PostgreSQL."""
