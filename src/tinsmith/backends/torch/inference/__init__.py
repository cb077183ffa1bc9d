"""The built-in sampler on PyTorch.

`sampler.py` runs the steps that `tinsmith.inference` schedules: through `paged_runner.py` on the
fast path, and through `hf_cache_runner.py` on the fallback path.

A *KV slot* is one token's place in the KV cache, and a *LoRA slot* is one adapter's place in
`LoRASlots`. A *version* is the number of a `Weights`.
"""
