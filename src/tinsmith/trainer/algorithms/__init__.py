"""The RL algorithms: from rewards to advantages, and from advantages to a weight update.

Start with `Updater.update` in `update.py`. It gets advantages from `advantages.py`, has
`objective.py` write the loss, and runs the models through `model_calls.py`.
"""
