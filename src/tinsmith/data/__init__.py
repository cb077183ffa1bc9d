"""Reads users' data sets."""
