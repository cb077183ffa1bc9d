"""Runs the code that a model wrote, under limits and apart from the user's files and network.

Modules whose names end in `_script` run in a process of their own and import no Tinsmith code.
"""
