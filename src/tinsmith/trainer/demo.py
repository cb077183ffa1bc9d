"""The task and the config of `tinsmith demo`.

The model reads a note about a parcel, and must reply with the one word that a question asks for.
"""

from typing import Any

import numpy as np

from tinsmith.core.rows import Row

_PROMPTS_PER_STEP = 8
_HELD_OUT_ROWS = 60

_CITIES = (
    "Lisbon Oslo Cairo Lima Tokyo Dublin Nairobi Vienna Sydney Toronto Madrid Seoul Boston Athens "
    "Delhi Rome Prague Denver Lagos Berlin Manila Geneva Houston Warsaw"
)
_GOODS = (
    "lamps chairs books shoes plates clocks towels candles pencils mirrors blankets bottles hats "
    "spoons maps drums kettles pillows brushes gloves radios baskets helmets ropes"
)
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_HELD_OUT_WORDS = 8  # Training never sees this many of the last cities and goods.

_NOTES = (
    "A parcel of {goods} goes to {city} on {day}.",
    "On {day} we send a box of {goods} to {city}.",
    "The shop in {city} expects its {goods} on {day}.",
)
_QUESTIONS = {
    "city": "Which city is named?",
    "goods": "What is being sent?",
    "day": "Which day is named?",
}


def demo_config(steps: int, seed: int) -> dict[str, Any]:
    """Returns the demo's config with its rows, and without the keys that choose the model."""
    rng = np.random.default_rng(seed)
    held_out_rows = make_rows(_HELD_OUT_ROWS, rng, held_out=True)
    training_rows = make_rows(steps * _PROMPTS_PER_STEP, rng, held_out=False)
    return {
        "steps": steps,
        "seed": seed,
        "batch_size": _PROMPTS_PER_STEP,
        "lora": {"rank": 16},
        "eval": {"data": held_out_rows, "pass_threshold": 1},
        "data": {"train": training_rows, "shuffle": False},
        "environment": {"reward": reward},
        "rollout": {"n_samples_per_prompt": 8, "max_tokens": 12},
        "optimizer": {"learning_rate": 4e-4},
        "checkpoints": {"interval": steps},
    }


def make_rows(count: int, rng: np.random.Generator, *, held_out: bool) -> list[dict[str, str]]:
    """Returns random questions with their answers. Held-out rows have other cities and goods."""
    part = slice(-_HELD_OUT_WORDS, None) if held_out else slice(-_HELD_OUT_WORDS)
    choices = {"city": _CITIES.split()[part], "goods": _GOODS.split()[part], "day": _DAYS.split()}
    rows = []
    for _ in range(count):
        facts = {field: str(rng.choice(words)) for field, words in choices.items()}
        asked_field = str(rng.choice(list(_QUESTIONS)))
        note = str(rng.choice(_NOTES)).format(**facts)
        question = f"{note} {_QUESTIONS[asked_field]} Answer in one word."
        rows.append({"question": question, "answer": facts[asked_field]})
    return rows


def reward(reply: str, row: Row) -> float:
    """Returns the share of the reply's characters that are the answer.

    This partial credit gives the model something to learn from before any reply is exactly right.
    """
    reply = reply.strip().lower()
    answer = row.answer.lower()
    return len(answer) / len(reply) if answer in reply else 0.0
