"""The cookbook's RL loop with a KL penalty, for whose reference model its own command line has no
flag.
"""

import asyncio
import sys

from tinker_cookbook.recipes.math_rl.train import get_dataset_builder
from tinker_cookbook.rl import train

if __name__ == "__main__":
    given = dict(argument.split("=", 1) for argument in sys.argv[1:])
    model = given["model_name"]
    config = train.Config(
        kl_penalty_coef=float(given.pop("kl_penalty_coef")),
        kl_reference_config=train.KLReferenceConfig(base_model=model),
        dataset_builder=get_dataset_builder("arithmetic", 8, model, given["renderer_name"], 16),
        recipe_name="kl_penalty",
        learning_rate=4e-3,
        max_tokens=5,
        max_steps=6,
        **given,
    )
    asyncio.run(train.main(config))
