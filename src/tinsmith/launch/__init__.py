"""Wires the parts together: builds an engine, a server or a run's models from options."""
