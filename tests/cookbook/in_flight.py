"""The cookbook's `math_rl` command, which here also says after each update what its first sampler
has become.
"""

import runpy

import tinker

from tests.server.sdk import EXAMPLE_TOKENS

publish = tinker.TrainingClient.save_weights_and_get_sampling_client
sample = tinker.SamplingClient.sample
published = []


async def watched_publish(trainer, *args, **kwargs):
    published.append(newest := await publish(trainer, *args, **kwargs))
    probe = tinker.ModelInput.from_ints(EXAMPLE_TOKENS)
    first, last = [sum((await each.compute_logprobs(probe))[1:]) for each in (published[0], newest)]
    print(f"first sampler {first}, newest sampler {last}", flush=True)
    return newest


def watched_sample(sampler, *args, **kwargs):
    print(f"sampled from a published sampler: {sampler in published}", flush=True)
    return sample(sampler, *args, **kwargs)


if __name__ == "__main__":
    tinker.TrainingClient.save_weights_and_get_sampling_client = watched_publish
    tinker.SamplingClient.sample = watched_sample
    runpy.run_module("tinker_cookbook.recipes.math_rl.train", run_name="__main__")
