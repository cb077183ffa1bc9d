"""An SDK client with the default adapter, which takes a step for each line of its input.

It prints the trainer's and the sampler's log-probabilities, and the length of a longest sample.
"""

import json
import os
import sys

import tinker

from tests.server import sdk

if __name__ == "__main__":
    trainer = tinker.ServiceClient().create_lora_training_client(sys.argv[1]).result()
    for _ in sys.stdin:
        sdk.train(trainer, learning_rate=1e-3)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        (longest,) = sdk.sample(sampler, max_tokens=None, stop=[], seed=0).result().sequences
        report = (
            sdk.trainer_logprobs(trainer).tolist(),
            sdk.sampler_logprobs(sampler).tolist(),
            len(longest.tokens),
        )
        print(json.dumps(report), flush=True)
    os._exit(0)
