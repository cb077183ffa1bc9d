"""Schedules sampling and keeps the books of the KV cache. It is plain Python and numpy, with no tensors."""
