"""Digests of the code that a user gives a run, so that a resumed run notices an edit."""
