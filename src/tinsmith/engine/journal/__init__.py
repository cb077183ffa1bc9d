"""A write-ahead log of training requests, so that what was acknowledged survives a crash.

A model is its last snapshot, and the commands since. The files' format is in `store/journal`.
"""
