"""The built-in sampler on PyTorch.

`sampler.py` runs the steps that `tinsmith.inference` schedules: through `paged_runner.py` on the
fast path, and through `hf_cache_runner.py` on the fallback path.
"""
