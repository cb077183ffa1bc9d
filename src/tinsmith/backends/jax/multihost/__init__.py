"""Several hosts as one mesh: process 0 decides everything, and the others repeat its calls."""
