"""Estimates a run's or a server's memory from its models' configs, before any weights are read.

It has few formulas of its own. It builds each model on the meta device, and asks the code that
sizes micro-batches, train states and the KV cache what it would do on a device of the given size.
"""
