"""Rows as the trainer uses them: tokenised, filtered by length, and put in training order."""
