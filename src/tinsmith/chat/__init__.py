"""Conversations: their messages, the prompt that they make, and the text and tool calls of a reply."""
