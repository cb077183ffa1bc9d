"""Training loops. They know only the `Service` protocol."""
