"""The built-in sampler on PyTorch."""
