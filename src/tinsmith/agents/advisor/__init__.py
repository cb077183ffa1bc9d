"""The `advisor` agent, in which the model advises a frozen solver that writes programs."""
