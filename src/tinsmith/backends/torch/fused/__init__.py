"""Faster replacements for the norms, MLPs and attention modules of Llama-like models."""
