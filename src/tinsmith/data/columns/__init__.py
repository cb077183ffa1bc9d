"""Interprets a record's columns: its prompt, answer, choices, feedback and token ids."""
