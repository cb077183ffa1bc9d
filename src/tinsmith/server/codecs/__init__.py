"""The shapes of the Tinker API on the wire, and their conversion to and from our own types."""
