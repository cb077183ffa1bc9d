"""A program that uses a local cluster, prints what it observes, and waits to be killed."""

import json
import os
import signal
import subprocess
import sys
import threading

import ray

from tinsmith.backends.ray.actors import launch_on_ray
from tinsmith.backends.ray.connection import connect
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions


def launch_error(device="cpu", address=None):
    try:
        with launch_on_ray(
            ModelOptions("", device, backend="fsdp", ray_address=address), 1
        ) as start:
            start(lambda: None)
    except UserError as error:
        return str(error)


def stderr_with_another_token():
    address = ray.get_runtime_context().gcs_address
    script = f"import ray; ray._raylet.GcsClient(address={address!r}).get_all_node_info(timeout=5)"
    environment = {**os.environ, "RAY_AUTH_TOKEN": "another"}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    ).stderr


def main():
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    with connect(None) as cluster:
        with connect(None) as again:
            observations = {"shared": again is cluster, "folder": cluster.folder}
        observations["home"] = ray.get(ray.remote(lambda: os.path.expanduser("~")).remote())
        observations["another token"] = stderr_with_another_token()
        observations["too small"] = launch_error("cuda")
        observations["elsewhere"] = launch_error(address="127.0.0.1:1")
        observations["not installed"] = launch_error()
        os.killpg(0, signal.SIGTERM)
        stopped.wait()
        observations["after a signal"] = len(ray.nodes())
        print(json.dumps(observations), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
