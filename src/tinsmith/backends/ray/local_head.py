"""The program that runs a local Ray cluster. It prints the address, and waits for its input to end.

The input ends however the server does, so even a SIGKILL leaves no process and no file behind.
"""

import os
import shutil
import sys

from tinsmith.system.processes import descendants, kill_all, wait_for_exit


def main(folder: str) -> None:
    """Runs the cluster with its files in `folder`, and deletes that folder at the end."""
    import ray

    try:
        # Ray opens its own folder to every account, so that lies inside the private one, which
        # holds the token. `_temp_dir` is documented, despite its underscore.
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=os.path.join(folder, "ray"),
        )
        print(ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    finally:
        ray_processes = descendants(os.getpid())
        kill_all(ray_processes)
        wait_for_exit(ray_processes, timeout_seconds=1)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's own exit handler would wait for the processes that are gone.


if __name__ == "__main__":
    main(sys.argv[1])
