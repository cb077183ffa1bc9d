"""Packs the sequences of a training request into micro-batches. It is plain Python and numpy, with no tensors."""
