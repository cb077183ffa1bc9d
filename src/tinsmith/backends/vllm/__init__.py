"""Sampling on vLLM servers over HTTP. Tinsmith's own process never imports the `vllm` package.

`factory.py` opens a `VllmSampler` (`sampler.py`). For each request:

1. `weight_sync.py` writes the weights to a folder that the servers share, once for each version.
2. `replica_pool.py` chooses a server, loads the weights there, and gives out a `ReplicaLease`.
3. `generation.py` and `prompt_logprobs.py` make their requests through that lease.

A *replica* is one server. Its *label* is the `weight_version` string by which it names the model
weights that it has (see `replica.py`). A *full model* is a checkpoint of all the weights, as
opposed to an adapter; messages to users call it "whole weights".

`managed` starts the servers on Ray, unless the user runs their own. `extensions` runs inside vLLM.
"""
