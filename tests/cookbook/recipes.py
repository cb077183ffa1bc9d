"""Runs a cookbook recipe from its command line, and reads what it logged."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from tests import forking
from tests.paths import ROOT


@dataclass
class Recipe:
    module: str
    settings: dict
    folder: Path
    environment: dict

    @contextlib.contextmanager
    def started(self, **more):
        settings = (
            {"renderer_name": "qwen3_instruct", "log_path": self.folder / "log"}
            | self.settings
            | more
        )
        command = [
            sys.executable,
            "-m",
            self.module,
            *(f"{name}={value}" for name, value in settings.items()),
        ]
        with (
            (self.folder / "output").open("w") as output,
            forking.Process(
                command,
                cwd=ROOT,
                env=self.environment,
                stdout=output,
                stderr=output,
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def run(self, **more):
        with self.started(**more) as process:
            assert process.wait() == 0, self.output[-5000:]
        return self

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def checkpoints(self):
        return {record["name"]: record for record in self._records("checkpoints.jsonl")}

    def metric(self, name):
        return [record[name] for record in self._records("metrics.jsonl") if name in record]

    def _records(self, name):
        file = self.folder / "log" / name
        whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in whole_lines]
