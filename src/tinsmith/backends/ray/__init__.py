"""Runs a backend as a group of worker processes on Ray."""
