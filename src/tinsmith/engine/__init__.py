"""Validates requests, runs each model's in order, shares the device, and survives restarts.

Start at `engine.py`, the entry point for one base model. It gives each model a `model_queue.py`,
and runs all device work on `device_loop.py`. `local_service.py` offers an engine to the trainer in
this process.

Only a server uses `registry.py`, `sessions.py`, `session_manager.py`, `checkpoints.py`,
`uploads.py`, `samplers.py`, `sampler_weights.py` and the `journal` package. In those, a *sampler*
is what the Tinker API calls one: a client's handle on some weights. In the rest, it is the
`Sampler` that generates tokens.
"""
