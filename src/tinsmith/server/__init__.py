"""The Tinker and OpenAI APIs over HTTP. This package translates, and keeps no model state.

A request passes through `middleware`, is checked by `auth`, reaches one of the `routes`, and is
decoded by `codecs`. `state.py` wires the parts together, and `serve.py` runs them.
"""
