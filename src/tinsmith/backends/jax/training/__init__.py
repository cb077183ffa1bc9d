"""Training in JAX: micro-batches of prefix trees, run a layer at a time, and AdamW."""
