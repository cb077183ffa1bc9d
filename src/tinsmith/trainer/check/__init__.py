"""`tinsmith check`: what the trainer makes of a config and its data, found without loading any weights."""
