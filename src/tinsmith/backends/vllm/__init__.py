"""Sampling on vLLM servers, over HTTP. Nothing here imports vLLM."""
