"""Builds the manual in docs/: the generators of its references, and a hook for mkdocs."""
