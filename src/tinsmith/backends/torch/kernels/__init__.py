"""Triton kernels for CUDA devices.

Each has a plain PyTorch implementation, which CPUs run and which `self_check/kernels.py` compares
it with at start-up. Import a kernel's module only where it is used, because Triton comes only with
CUDA builds of PyTorch.
"""
