"""An example as the official SDK takes it. SkyRL's environment imports this too."""

import tinker

from benchmarks.workloads import Example


def datum(example: Example) -> tinker.Datum:
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(example.tokens[:-1]),
        loss_fn_inputs={"target_tokens": example.tokens[1:], "weights": example.weights()},
    )
