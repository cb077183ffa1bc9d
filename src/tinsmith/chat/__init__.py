"""Conversations: their messages, and the tool calls in a model's replies."""
