"""The built-in samplers but for their tensors: scheduling, and the KV cache's bookkeeping.

It is plain Python and numpy, and the PyTorch and JAX backends share it.
"""
