"""Runs RL and SFT from a config, on any `Service`. `run.py` is the way in."""
