"""Runs `forward_backward` requests in micro-batches, and holds each model's train state."""
