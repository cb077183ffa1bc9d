"""The cookbook's DPO loop on a local file, for which its own command line has no flag."""

import sys

from tinker_cookbook.preference import dpo_datasets, preference_datasets, train_dpo
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

if __name__ == "__main__":
    given = dict(argument.split("=", 1) for argument in sys.argv[1:])
    pairs = preference_datasets.ComparisonBuilderFromJsonl(train_path=given.pop("pairs"))
    common = ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=given["model_name"],
        renderer_name=given["renderer_name"],
        max_length=128,
        batch_size=4,
    )
    data = dpo_datasets.DPODatasetBuilderFromComparisons(
        common_config=common, comparison_builder=pairs
    )
    train_dpo.main(
        train_dpo.Config(**given, recipe_name="dpo", dataset_builder=data, learning_rate=1e-2)
    )
