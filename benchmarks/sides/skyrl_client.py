"""Calls SkyRL's server with the SDK of SkyRL's own environment, in which this runs.

A line of JSON in, and one out.
"""

import json
import sys

import numpy as np
import tinker

from benchmarks.sides.sdk import datum
from benchmarks.workloads import LEARNING_RATE, RANK, Example


class Client:
    def __init__(self, model: str) -> None:
        self._trainer = tinker.ServiceClient().create_lora_training_client(
            model, rank=RANK, train_unembed=False
        )

    def train(self, fields: list[dict]) -> float:
        examples = [Example(**each) for each in fields]
        passed = self._trainer.forward_backward(list(map(datum, examples)), "cross_entropy")
        stepped = self._trainer.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE))
        outputs = passed.result().loss_fn_outputs
        _ = stepped.result()
        # It reports no sum of the losses.
        return -sum(
            np.dot(out["logprobs"].data, each.weights())
            for out, each in zip(outputs, examples, strict=True)
        )

    def publish(self) -> None:
        self._sampler = self._trainer.save_weights_and_get_sampling_client()

    def sample(self, prompts: list[list[int]], samples: int, max_tokens: int) -> list[list[int]]:
        params = tinker.SamplingParams(max_tokens=max_tokens, stop=[])
        calls = [
            self._sampler.sample(tinker.ModelInput.from_ints(each), samples, params)
            for each in prompts
        ]
        return [list(sequence.tokens) for call in calls for sequence in call.result().sequences]


if __name__ == "__main__":
    answers = sys.stdout
    sys.stdout = sys.stderr
    client = Client(sys.argv[1])
    print("null", file=answers, flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(client, name)(*arguments)), file=answers, flush=True)
