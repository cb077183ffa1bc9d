"""Learns what a chat template supports, by rendering small dummy conversations with it."""
