"""Runs attempts at rows, and records each of the model's turns as the exact tokens to train on."""
