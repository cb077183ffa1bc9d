"""Sampling on vLLM servers over HTTP. Only `extensions`, which runs inside vLLM, imports it.

`sampler.py` is the entry point. It has `weight_sync.py` write each version of the weights once,
and `replica_pool.py` lease it a server that has them loaded. `managed` starts the servers on Ray,
unless the user has.
"""
