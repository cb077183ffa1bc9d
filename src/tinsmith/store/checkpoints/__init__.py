"""The files of checkpoints: their format, where they are kept, and how users import them."""
