"""Makes `python -m tinsmith` the same as `tinsmith`."""

from tinsmith.cli import main

main()
