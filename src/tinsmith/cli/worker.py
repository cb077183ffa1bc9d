"""The command that lends a host to a server or a run on the JAX backend."""

import signal
from typing import Annotated

import typer


def worker(
    coordinator_address: Annotated[
        str, typer.Option(help="As in process 0's backend config.", metavar="HOST:PORT")
    ],
    num_processes: Annotated[int, typer.Option(min=2, help="How many there are, with process 0.")],
    process_id: Annotated[
        int, typer.Option(min=1, help="This one's own number. The server or the run is 0.")
    ],
) -> None:
    """Lend this host's devices to a server or a run that has --backend jax."""
    from tinsmith.backends.jax.factory import work

    # A worker has nothing to save, and waits in native code where Python would not see Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    work(coordinator_address, num_processes, process_id)
