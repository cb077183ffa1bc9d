"""The benchmarks stay runnable. Nothing here looks at a time."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks import workloads

ROOT = Path(__file__).parent.parent
ABSENT = ["tinker", "fastapi", "uvicorn", "sqlalchemy", "alembic", "pydantic", "platformdirs"]


def test_workloads_have_the_stated_shapes():
    made = {name: make(lambda count: [1] * count) for name, make in workloads.STANDARD.items()}
    assert sum(len(example.tokens) for example in made["sft"].examples) == 16 * (32 + 256) / 2
    assert sum(sum(example.weights()) for example in made["group"].examples) == 16 * (16 + 96) / 2
    assert [len(example.tokens) for example in made["turns"].examples] == [72, 144, 216, 288, 360, 432] * 4


def test_direct_mode_needs_none_of_the_servers_libraries(tmp_path, device):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    arguments = ["group", "--direct", "--model", "random-tiny", "--repeats", "1", "--device", device]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), "src"])}
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert "| `group` |" in done.stdout, done.stderr


def test_the_dispatch_benchmark_runs(model_folder):
    arguments = ["0.01", "--model", model_folder, "--episodes", "4", "--bound", "2", "--repeats", "1"]
    command = [sys.executable, "-m", "benchmarks.dispatch", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": "src"}, capture_output=True, text=True)
    assert "| 0.01 s |" in done.stdout, done.stderr
