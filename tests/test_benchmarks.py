"""The benchmarks stay runnable. Nothing here looks at a time."""

import contextlib
import os
import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from benchmarks import growth, workloads
from benchmarks.measure.limit import Shape, least_seconds, phases
from benchmarks.measure.machine import Machine
from benchmarks.measure.rounds import OUT_OF_MEMORY, Result
from benchmarks.measure.runner import Side, Timing
from benchmarks.measure.table import Row, table
from benchmarks.models import Setup, available_model
from benchmarks.sides.plain import lora_config
from benchmarks.workloads import Example, Rollout, Train
from tests import needs
from tests.paths import ROOT

SERVER_LIBRARIES = ["tinker", "fastapi", "uvicorn", "sqlalchemy", "alembic", "platformdirs"]

# A benchmark starts a process for each measurement, and measures the machine on large arrays. That
# is for the sake of its figures, which no test reads.
QUICK_MAIN = """
import importlib, sys
from benchmarks.measure import machine, runner
machine._PRODUCTS = dict.fromkeys(machine._PRODUCTS, [(64, 64, 64)])
machine._READ_BYTES = 2**20
runner.call_in_subprocess = lambda function, *arguments: function(*arguments)
importlib.import_module(sys.argv.pop(1)).main()
"""


def run_without_server_libraries(module, arguments, folder):
    """Runs a benchmark in processes where importing one of the server's libraries fails."""
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({SERVER_LIBRARIES}))"
    (folder / "sitecustomize.py").write_text(blocker)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), "src"])}
    command = [sys.executable, "-c", QUICK_MAIN, module, "--model", "random-tiny", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_workloads_have_the_stated_shapes():
    made = {name: make(lambda count: [1] * count) for name, make in workloads.STANDARD.items()}
    assert sum(len(example.tokens) for example in made["sft"].examples) == 16 * (32 + 256) / 2
    assert sum(sum(example.weights()) for example in made["group"].examples) == 16 * (16 + 96) / 2
    assert [len(example.tokens) for example in made["turns"].examples] == [
        72,
        144,
        216,
        288,
        360,
        432,
    ] * 4


def test_the_limit_counts_the_weights_of_the_real_model():
    config = Setup("random-8b", "cpu").config()
    with torch.device("meta"):
        model = peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_config(config), lora_config()
        )
    shape, (trained, total) = Shape.of(config), model.get_nb_trainable_parameters()
    norms = (2 * 32 + 1) * 4096
    embedding = 128256 * 4096
    assert total - trained == 8_030_261_248 == shape.weights + embedding + norms
    assert shape.layers * shape.adapter == trained


def test_the_limit_counts_a_shared_prefix_once_and_the_head_only_where_there_is_a_loss():
    work = Train([Example([1, 2, 3, 4, 5], 3), Example([1, 2, 3, 6, 7], 3)])
    layers = Shape(2, 1, 0, 0, 0)
    head = Shape(2, 0, 0, 0, 1)
    # The inputs are 1, 2, 3, 4 and 6. Only the last three have a loss, and so need the last layer
    # and the head.
    assert phases(work, layers, 4)[0].flops == 4 * (5 + 3)
    assert phases(work, head, 4)[0].flops == 4 * 3


def test_each_step_of_sampling_takes_its_arithmetic_or_its_reading_whichever_is_longer():
    work = Rollout([[1, 2]], samples=10, max_tokens=3)
    shape = Shape(1, 0, 0, 0, head=100)
    machine = Machine("", False, "float32", weight_bytes=4, flops=1000, bandwidth=400)
    assert least_seconds(work, shape, machine) == max(0.2, 1) + 2 * max(2, 1)


@pytest.mark.parametrize(
    ("peer", "cells", "is_sound"),
    [
        (
            Result([Timing(0.1, 50, True), Timing(8, 50, False), Timing(6, 50, False)]),
            "6.00 s | 2.00 s | 3.00x",
            True,
        ),
        (Result([Timing(6, 60, False)]), "6.00 s | 2.00 s | different work", False),
        (Result(failure=OUT_OF_MEMORY), "out of memory | 2.00 s | ", True),
        (Result(failure="failed"), "failed | 2.00 s | ", False),
    ],
)
def test_a_speed_up_is_shown_only_for_the_same_work(peer, cells, is_sound):
    sides = tuple(Side(label, "", Setup("", "")) for label in ("peer", "ours"))
    row = Row("sft", Train([]), sides, peer, Result([Timing(2, 50, False)]))
    assert f"| `sft` | peer | {cells} | 25% |" in table([row], lambda work: 0.5)
    assert row.is_sound == is_sound


def test_with_no_download_the_model_has_random_weights(tmp_path, monkeypatch, device):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert available_model(device) == {"cpu": "random-135m", "cuda": "random-8b"}[device]


def test_direct_mode_needs_none_of_the_servers_libraries(tmp_path, device):
    arguments = ["group", "--direct", "--repeats", "1", "--device", device]
    done = run_without_server_libraries("benchmarks.__main__", arguments, tmp_path)
    assert re.search(r"`group` .*\dx \| \d+% \|", done.stdout), done.stderr


def test_our_side_of_a_grpo_step_trains_on_every_token():
    needs.modules("tinker")
    from benchmarks.sides.trainer import Trainer

    with contextlib.closing(Trainer(Setup("random-tiny", "cpu"))) as side:
        assert side.grpo_step(Rollout([[5, 6, 7], [8, 9, 10]], samples=4, max_tokens=6))[
            1
        ] == 2 * 4 * (3 + 6)


def test_the_growth_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["growth", "planning", "--repeats", "1"])
    growth.main()
    assert "| `planning`, 1,000 to 10,000 |" in capsys.readouterr().out


def test_the_dispatch_benchmark_runs(model_folder):
    arguments = [
        "0.01",
        "--model",
        model_folder,
        "--episodes",
        "4",
        "--bound",
        "2",
        "--repeats",
        "1",
    ]
    command = [sys.executable, "-m", "benchmarks.dispatch", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": "src"}, capture_output=True, text=True
    )
    assert "| 0.01 s |" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "flags",
    [[], pytest.param(["--quantization", "nf4"], marks=pytest.mark.gpu)],
    ids=["16 bits", "nf4"],
)
def test_the_gpu_benchmark_prints_its_table_and_profiles_with_only_the_model_libraries(
    flags, tmp_path, device
):
    arguments = ["--longest", "32", "--device", device, *flags]
    done = run_without_server_libraries("benchmarks.gpu", arguments, tmp_path)
    assert re.search(
        r"Ten decoding steps:.*% of the bandwidth.*% of the rate.*Speed-up.*\dx", done.stdout, re.S
    ), done.stderr
