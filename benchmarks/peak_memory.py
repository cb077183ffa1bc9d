"""Measures the peak resident memory of a short `tinsmith train`, in bf16 and in nf4, on a CPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_CONFIG = """
method = "sft"
device = "cpu"
dtype = "bfloat16"
steps = 2
batch_size = 1
data.train = "rows.jsonl"
"""
# `transformers` maps a 16-bit model's files, and the pages of the matrices that are copied to be
# fused stay resident. They would flatter nf4, so in this program it reads the files and maps none.
_TINSMITH = """
import safetensors
import transformers.modeling_utils

from tinsmith.cli import main

def read_without_mapping(file, **options):
    return safetensors.safe_open(file, **options | {"backend": "pread"})

transformers.modeling_utils.safe_open = read_without_mapping
main()
"""
_ROWS = [
    {"prompt": "Name a metal.", "completion": "Tin."},
    {"prompt": "Name a tool.", "completion": "Shears."},
]


def peak_of_run(overrides: list[str]) -> int:
    """Returns the most bytes that a whole run has resident, from its imports to its checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "run.toml")
        config.write_text(_CONFIG)
        Path(folder, "rows.jsonl").write_text("\n".join(map(json.dumps, _ROWS)))
        command = [sys.executable, "-c", _TINSMITH, "train", str(config), f"run_dir={folder}/run"]
        process = subprocess.Popen([*command, *overrides], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss * _RSS_UNIT_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peak_memory", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both runs' configs")
    parser.add_argument("--model", default=_MODEL)
    args = parser.parse_args()
    peaks = {}
    for quantization in ("none", "nf4"):
        started_at = time.monotonic()
        keys = [f"model={args.model}", f"quantization={quantization}", *args.overrides]
        peaks[quantization] = peak_of_run(keys)
        seconds = time.monotonic() - started_at
        print(f"{quantization}: {peaks[quantization] / 1e9:.2f} GB, {seconds:.0f} s", flush=True)
    print(f"nf4 takes {peaks['nf4'] / peaks['none']:.0%} of the memory.")


if __name__ == "__main__":
    main()
