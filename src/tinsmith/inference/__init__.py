"""The host's side of the built-in samplers: scheduling, and the KV cache's bookkeeping.

This is plain Python and numpy, which the PyTorch and JAX backends share. Start with `sampler.py`,
then `sequence.py` and `paged_scheduler.py`. These words are used throughout:

    sequence   one sample of a request: its prompt and the tokens generated so far
    step       one round of planning and running the model, on some tokens of some sequences
    chunk      the tokens of one sequence that a step runs
    slot       the place of one token's keys and values in a paged cache: a page of one token
    version    the number of one `Weights`, or `BASE_VERSION` for the base model
    episode    a series of requests in which each prompt continues the last, as an agent's turns do
    history    an episode's earlier turns, as a prefix in the cache
"""
