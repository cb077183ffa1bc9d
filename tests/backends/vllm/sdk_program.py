"""A client with the SDK's default adapter.

For each line that it reads, it takes a step and reports on the sampler.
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
        found = (
            sdk.probe(trainer).tolist(),
            sdk.probe_sampler(sampler).tolist(),
            len(longest.tokens),
        )
        print(json.dumps(found), flush=True)
    os._exit(0)
