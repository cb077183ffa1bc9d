"""Builds the manual in docs/: the generator of its settings reference, and a hook for mkdocs."""
