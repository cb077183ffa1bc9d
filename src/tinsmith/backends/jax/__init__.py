"""Training and sampling in JAX, on a mesh of CPUs, GPUs or TPUs.

`backend.py` and `inference/sampler.py` plan on the host. Only `model_runner.py` touches the
devices, so other hosts take part by repeating its calls.
"""
