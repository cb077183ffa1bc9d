"""Fills the caches that every process which loads a model would otherwise fill for itself.

`forking.py` imports this in the process that it forks.
"""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# The first call compiles over a thousand patterns, which is half of a tiny server's start-up.
get_checkpoint_conversion_mapping("llama")
