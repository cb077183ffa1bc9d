"""Adapters that run the environments and scorers of other packages."""
