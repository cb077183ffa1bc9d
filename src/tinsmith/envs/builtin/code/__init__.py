"""The `code` environment, which runs the program in a reply against a row's tests."""
