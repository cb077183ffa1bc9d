"""Packs a training request's sequences into micro-batches, in plain Python and numpy."""
