"""An SDK client that takes a step, waits for a line of input, and takes another.

It prints the trainer's and the sampler's log-probabilities, and leaves its session open.
"""

import json
import os
import sys

import tinker

from tests.server import sdk

if __name__ == "__main__":
    trainer = (
        tinker.ServiceClient().create_lora_training_client(sys.argv[1], rank=4, seed=1).result()
    )
    sdk.train(trainer)
    print("trained", flush=True)
    input()
    sdk.train(trainer)
    logprobs = (
        sdk.trainer_logprobs(trainer),
        sdk.sampler_logprobs(trainer.save_weights_and_get_sampling_client().result()),
    )
    print(json.dumps([array.tolist() for array in logprobs]), flush=True)
    os._exit(0)
