"""Checks requests, keeps each model's in order, shares the device between them, and recovers them after a restart."""
