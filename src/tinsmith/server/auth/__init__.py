"""Who sent a request, and what they may touch: keys, signed tokens and ownership."""
