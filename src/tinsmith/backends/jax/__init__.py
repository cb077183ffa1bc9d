"""Training and sampling in JAX, on a mesh of CPUs, GPUs or TPUs."""
