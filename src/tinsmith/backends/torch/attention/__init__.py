"""Attention over a prefix tree for training, and over the paged KV cache for sampling.

Throughout, `lse` is the log-sum-exp of a query's attention scores. With it, results for different
parts of the keys can be merged.
"""
