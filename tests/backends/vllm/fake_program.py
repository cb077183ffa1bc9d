"""A program in the place of `vllm serve FOLDER`, with just the routes that supervision uses, and a
child of its own.

It lists its starts and calls in that folder, where a test's files tell it to fail.
"""

import http.server
import json
import os
import subprocess
import sys
import time
from pathlib import Path


def main(folder, *flags):
    child = subprocess.Popen(["sleep", "1000"])
    given = dict(flag.removeprefix("--").partition("=")[::2] for flag in flags)

    def note(event, **facts):
        with open(folder / "events", "a") as events:
            events.write(json.dumps({"event": event, "port": int(given["port"]), **facts}) + "\n")

    class Routes(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/is_sleeping" and (folder / f"die {given['port']}").exists():
                (folder / f"fail health {given['port']}").touch()
                time.sleep(1000)
            self.send_response(
                500 if (folder / f"fail {self.path[1:]} {given['port']}").exists() else 200
            )
            self.end_headers()

        def do_POST(self):
            if not self.rfile.read(int(self.headers["Content-Length"])):  # only a sample has a body
                note(self.path)
            self.do_GET()

        def log_message(self, *_):
            pass

    pids = {"pid": os.getpid(), "child": child.pid, "actor": os.getppid()}
    note("start", flags=given, environment=dict(os.environ), umask=os.umask(0o077), **pids)
    while (folder / "stall").exists():
        time.sleep(0.02)
    if (folder / "crash").exists():
        print(
            "(EngineCore) ValueError: the first cause",
            *(f"line {index}" for index in range(100)),
            sep="\n",
        )
        sys.exit("the last word")
    http.server.ThreadingHTTPServer((given["host"], int(given["port"])), Routes).serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[2]), *sys.argv[3:])
