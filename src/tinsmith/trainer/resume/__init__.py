"""What it takes to resume a run: finding its checkpoints, and noticing what has changed since.

Run folders store the digests that are computed here, so no change to this package may alter one.
"""
