"""Triton kernels. Each has a plain PyTorch twin, which CPUs run and `kernel_checks` compares it with at start-up.

Import a kernel's module only where it is used, since Triton comes only with CUDA builds of PyTorch.
"""
