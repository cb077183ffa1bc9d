"""Text parsers that the graders share: reasoning markup, answer formats, numbers and choices."""
