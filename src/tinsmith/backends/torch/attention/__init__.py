"""Attention over a prefix tree for training, and over the paged KV cache for sampling."""
