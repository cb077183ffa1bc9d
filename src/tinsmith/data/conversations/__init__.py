"""Converts the messages, tools and tool calls of common data formats into OpenAI's format."""
