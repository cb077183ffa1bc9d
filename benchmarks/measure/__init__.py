"""Times the sides against each other, and against what the machine could do."""
