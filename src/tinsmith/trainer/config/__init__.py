"""A run's config: its schema, how it is loaded and stored, and how mistakes are reported."""
