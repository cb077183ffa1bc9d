"""What the built-in samplers share: everything but the tensors."""
