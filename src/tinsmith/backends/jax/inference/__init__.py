"""The JAX sampler. `sampler.py` and `tenants.py` decide, on the host; the `Machine` runs the rest."""
