"""Environments, their graders, and the sandbox."""
