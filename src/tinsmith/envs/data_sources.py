"""Chooses the built-in for a row that names none, by the `data_source` names that verl grades."""

import re
from collections.abc import Collection

from tinsmith.core.rows import Row

_NUMINA = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_MATH = (
    "lighteval/MATH",
    "DigitalLearningGmbH/MATH-lighteval",
    "HuggingFaceH4/MATH-500",
    "hiyouga/geometry3k",
)
_BUILT_INS = {
    "openai/gsm8k": "gsm8k",
    **dict.fromkeys(["math", *_MATH, *(f"numina_{name}" for name in _NUMINA)], "math"),
    **dict.fromkeys(["math_dapo", "math_dapo_reasoning"], "aime"),
    **dict.fromkeys(["codecontests", "apps", "codeforces", "taco"], "code"),
}


def built_in_for(row: Row, configured: Collection[str]) -> str:
    """Returns the built-in's id. `configured` are the ids that have a table in the config."""
    name = row.data_source
    if name.startswith("searchR1_") and "search" in configured:  # it cannot run without a retriever
        return "search"
    chosen = "aime" if name.startswith("aime") else _BUILT_INS.get(name)
    if chosen is None or _is_named_after_its_file(row):
        return "answer"
    return "answer" if "answer" in configured and chosen not in configured else chosen


def _is_named_after_its_file(row: Row) -> bool:
    """Says whether the `data_source` is only the default one. A file called apps.csv need not hold programs."""
    in_path = re.search(rf"(?:\A|/){re.escape(row.data_source)}(?:[./]|\Z)", row.file or row.origin)
    return "reward_model" not in row.extras and "/" not in row.data_source and in_path is not None
