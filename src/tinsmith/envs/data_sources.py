"""Chooses the built-in environment for a row that names none, from verl's `data_source` names."""

import re
from collections.abc import Collection

from tinsmith.core.rows import Row

_DATA_SOURCES_BY_BUILT_IN = {
    "gsm8k": ("openai/gsm8k",),
    "math": (
        "math",
        "lighteval/MATH",
        "DigitalLearningGmbH/MATH-lighteval",
        "HuggingFaceH4/MATH-500",
        "hiyouga/geometry3k",
        "numina_aops_forum",
        "numina_synthetic_math",
        "numina_amc_aime",
        "numina_synthetic_amc",
        "numina_cn_k12",
        "numina_olympiads",
    ),
    "aime": ("math_dapo", "math_dapo_reasoning"),
    "code": ("codecontests", "apps", "codeforces", "taco"),
}
_BUILT_IN_BY_DATA_SOURCE = {
    data_source: built_in
    for built_in, data_sources in _DATA_SOURCES_BY_BUILT_IN.items()
    for data_source in data_sources
}


def built_in_for(row: Row, configured: Collection[str]) -> str:
    """Returns the id of the row's built-in. `configured` holds the ids that have a config table."""
    data_source = row.data_source
    # `search` cannot run without a retriever, so it needs its table.
    if data_source.startswith("searchR1_") and "search" in configured:
        return "search"
    if data_source.startswith("aime"):
        built_in: str | None = "aime"
    else:
        built_in = _BUILT_IN_BY_DATA_SOURCE.get(data_source)
    if built_in is None or _is_named_after_its_file(row):
        return "answer"
    # A table for `answer`, and none for the built-in, shows that the user expects `answer`.
    if "answer" in configured and built_in not in configured:
        return "answer"
    return built_in


def _is_named_after_its_file(row: Row) -> bool:
    """Returns whether the `data_source` is only the default, which comes from the file's name.

    Such a name says nothing about the grader: a file called apps.csv need not hold programs.
    """
    is_verl_row = "reward_model" in row.extras
    if is_verl_row or "/" in row.data_source:
        return False
    path_part = rf"(?:\A|/){re.escape(row.data_source)}(?:[./]|\Z)"
    return re.search(path_part, row.file or row.origin) is not None
