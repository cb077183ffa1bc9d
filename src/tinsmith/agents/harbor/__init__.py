"""The `harbor` agent, which runs each rollout as a trial of the `harbor` package."""
