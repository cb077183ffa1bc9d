"""Several hosts as one mesh. Process 0 decides everything, and the others repeat its calls of the `Machine`."""
