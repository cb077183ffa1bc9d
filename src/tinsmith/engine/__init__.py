"""Validates requests, runs each model's in order, shares the device, and survives restarts.

`engine.py` is the entry point for one base model. `local_service.py` offers it to the trainer in
this process. A server adds sessions, checkpoints, samplers and the `journal` package on top.
"""
