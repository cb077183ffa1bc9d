"""A fake `vllm serve FOLDER`, with a child process and only the routes that supervision uses.

It logs its starts and calls in that folder, where a test's files tell it how to fail.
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
    options = dict(flag.removeprefix("--").partition("=")[::2] for flag in flags)

    def log_event(event, **details):
        with open(folder / "events", "a") as events:
            events.write(
                json.dumps({"event": event, "port": int(options["port"]), **details}) + "\n"
            )

    class Routes(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/is_sleeping" and (folder / f"die {options['port']}").exists():
                (folder / f"fail health {options['port']}").touch()
                time.sleep(1000)
            self.send_response(
                500 if (folder / f"fail {self.path[1:]} {options['port']}").exists() else 200
            )
            self.end_headers()

        def do_POST(self):
            if not self.rfile.read(int(self.headers["Content-Length"])):  # only a sample has a body
                log_event(self.path)
            self.do_GET()

        def log_message(self, *_):
            pass

    pids = {"pid": os.getpid(), "child": child.pid, "actor": os.getppid()}
    log_event("start", flags=options, environment=dict(os.environ), umask=os.umask(0o077), **pids)
    while (folder / "stall").exists():
        time.sleep(0.02)
    if (folder / "crash").exists():
        print(
            "(EngineCore) ValueError: the first cause",
            *(f"line {index}" for index in range(100)),
            sep="\n",
        )
        sys.exit("the last word")
    http.server.ThreadingHTTPServer((options["host"], int(options["port"])), Routes).serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[2]), *sys.argv[3:])
