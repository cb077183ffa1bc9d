"""The demo's task: read a note about a parcel, and reply with the one word that a question asks for."""

import numpy as np

from tinsmith.core.rows import Row

_CITIES = (
    "Lisbon Oslo Cairo Lima Tokyo Dublin Nairobi Vienna Sydney Toronto Madrid Seoul Boston Athens "
    "Delhi Rome "
    "Prague Denver Lagos Berlin Manila Geneva Houston Warsaw"
)
_GOODS = (
    "lamps chairs books shoes plates clocks towels candles pencils mirrors blankets bottles hats "
    "spoons maps drums "
    "kettles pillows brushes gloves radios baskets helmets ropes"
)
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_HELD_OUT = 8  # the last cities and goods, which training never sees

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


def make_rows(count: int, rng: np.random.Generator, *, held_out: bool) -> list[dict[str, str]]:
    part = slice(-_HELD_OUT, None) if held_out else slice(-_HELD_OUT)
    choices = {"city": _CITIES.split()[part], "goods": _GOODS.split()[part], "day": _DAYS.split()}
    rows = []
    for _ in range(count):
        facts = {field: str(rng.choice(words)) for field, words in choices.items()}
        asked = str(rng.choice(list(_QUESTIONS)))
        note = str(rng.choice(_NOTES)).format(**facts)
        rows.append(
            {"question": f"{note} {_QUESTIONS[asked]} Answer in one word.", "answer": facts[asked]}
        )
    return rows


def reward(reply: str, row: Row) -> float:
    """The share of the reply that is the answer, so that there is a slope to climb before any reply is right."""
    reply, answer = reply.strip().lower(), row.answer.lower()
    return len(answer) / len(reply) if answer in reply else 0.0
