"""The PyTorch backend, which trains and samples on one copy of a `transformers` model.

`factory.py` opens the backend. `loading.py` loads the model, wraps it as the `TorchModel` of
`model.py`, and runs the checks in `self_check/` to choose one of two ways to run it:

- On the *fast path*, a batch is one flat sequence with no padding, and attention is ours.
- On the *fallback path*, the model keeps its own attention and KV cache, and batches are padded.

`backend.py` trains with `training/`, and `inference/` samples. Both use `attention/`, `lora/`,
`fused/` and, on a GPU, the Triton kernels in `kernels/`.

`quantization/` has 4-bit weights. It loads a model as the distributed backends do, by filling the
empty one of `meta_model.py` through `shard_reader.py`.
"""
