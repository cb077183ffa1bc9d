"""The trainer's `Service` on a Tinker server that runs elsewhere, through the official SDK."""
