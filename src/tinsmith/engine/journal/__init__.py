"""A write-ahead log of training requests, so that what was acknowledged survives a crash.

A model is its last snapshot, and the commands since. The files' format is in `store/journal`.
Start at `model_journal.py`, which follows one command from its arrival to its reply.

Recovery can fail in two ways. A model's log is *damaged* if it cannot be read. A model is *broken*
if its log can be read, but the model in memory is not the one that the log describes.
"""
