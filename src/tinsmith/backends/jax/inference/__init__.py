"""Sampling in JAX.

`sampler.py`, `batching.py` and `device_adapters.py` plan on the host. The `ModelRunner` runs the
other modules on the devices.
"""
