"""The Tinker and OpenAI APIs over HTTP. This package translates, and keeps no model state.

A request passes through `middleware`, is checked by `auth`, reaches one of the `routes`, and is
decoded by `codecs`. A training request then goes to the journal, which starts it through
`commands.py`. Its client polls `futures.py` for the reply, and until it has that, the request
counts in `backlog.py`. `state.py` wires the parts together, and `serve.py` runs them.
"""
