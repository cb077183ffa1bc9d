"""The client side: what talks to a server that runs elsewhere."""
