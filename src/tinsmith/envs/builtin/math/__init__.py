"""The `math` and `aime` environments, which compare answers by their value."""
