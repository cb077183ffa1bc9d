"""Turns conversations into prompts, and sampled tokens into text, reasoning and tool calls."""
