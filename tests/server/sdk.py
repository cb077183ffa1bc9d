"""Short forms of the SDK's calls."""

import json
import os
import sys

import numpy as np
import tinker

EXAMPLE_TOKENS = [5, 17, 99, 4, 250, 31, 8, 120]

_RUN_COMMANDS = """
import sys
from tinker.cli.__main__ import main_cli

for line in sys.argv[1:]:
    main_cli(["--format", "json", *line.split()], standalone_mode=False)
    print(end=chr(0))
"""


def datum(tokens=EXAMPLE_TOKENS, **inputs):
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)} | inputs
    present = {name: value for name, value in inputs.items() if value is not None}
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=present
    )


def train(trainer, steps=1, tokens=EXAMPLE_TOKENS, learning_rate=1e-2):
    """Sends every call before it waits for any, and returns the last step's metrics."""
    futures = []
    for _ in range(steps):
        futures.append(trainer.forward_backward([datum(tokens)], "cross_entropy"))
        futures.append(trainer.optim_step(tinker.AdamParams(learning_rate=learning_rate)))
    return [future.result() for future in futures][-1].metrics


def trainer_logprobs(trainer, tokens=EXAMPLE_TOKENS):
    """Returns the model's log-probabilities of the tokens, which stand in for its weights."""
    result = trainer.forward([datum(tokens)], "cross_entropy").result()
    return result.loss_fn_outputs[0]["logprobs"].to_numpy()


def sampler_logprobs(sampler):
    return np.array(
        sampler.compute_logprobs(tinker.ModelInput.from_ints(EXAMPLE_TOKENS)).result()[1:]
    )


def sample(sampler, prompt=EXAMPLE_TOKENS, count=1, options=None, **params):
    params = tinker.SamplingParams(**{"max_tokens": 8} | params)
    return sampler.sample(tinker.ModelInput.from_ints(prompt), count, params, **options or {})


def commands(server, *lines):
    """Returns the output of each `tinker` command that has any. They share a process."""
    from tests import forking  # The old SDK's environment imports this module, and has no torch.

    line = [sys.executable, "-c", _RUN_COMMANDS, *lines]
    output = forking.check_output(line, env=os.environ | server.environment)
    return [json.loads(part) for part in output.split("\0") if part.strip()]


def folder_of(server, path):
    manifests = server.data.glob("checkpoints/*/tinsmith.json")
    return next(file.parent for file in manifests if json.loads(file.read_text())["path"] == path)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
