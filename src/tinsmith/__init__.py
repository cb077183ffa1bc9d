"""Reinforcement learning and fine-tuning for language models on your own hardware.

The public surface is the command line, the HTTP API and the names in `__all__`. Every submodule is internal.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
