"""The `tools` agent, in which the model calls Python functions until it answers."""
