"""Triton kernels for CUDA devices.

Each kernel has a plain PyTorch implementation, which CPUs run. `self_check/kernels.py` compares the
two at start-up. Import a kernel's module only where it is used, because Triton comes only with
CUDA builds of PyTorch.

In the attention kernels, `GROUP` is the number of query heads that share a KV head. `X_BLOCK` is
`X_DIM` padded to a power of two. A *sink* is one more key that every query sees, with a learned
score and a value of zero.
"""
