"""The program behind a local Ray cluster: it starts one, prints its address, and ends it when its own input closes.

The input closes however the server ends, so even a SIGKILL leaves no process and no file behind.
"""

import contextlib
import os
import shutil
import sys

import psutil


def main(folder: str) -> None:
    import ray

    try:
        # Ray opens its own folder to every account, so that lies inside the private one, which holds the token.
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=os.path.join(folder, "ray"),
        )
        print(ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    finally:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([each for each in descendants if _is_alive(each)], timeout=1)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's own exit would wait for the processes that are gone


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    main(sys.argv[1])
