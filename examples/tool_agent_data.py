"""Writes the data of tool_agent.toml and of its warm-up.

The two share the tool, but no question or answer.
"""

import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).parent / "data"

COLOURS = "red green blue white grey yellow pink brown"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOL = {
    "type": "function",
    "function": {"name": "lookup", "description": "Finds a record.", "parameters": PARAMETERS},
}


@dataclass(frozen=True)
class Topic:
    """Something that the warm-up's conversations look up."""

    subjects: str  # Separated by commas.
    tool_reply: str  # It has a gap for the subject, and then one for each question's answer.
    answers_by_question: dict[str, str]  # The possible answers, separated by spaces.


WARM_UP_TOPICS = [
    Topic(
        "lamp,desk,rug,vase,clock,sofa,kettle,mirror",
        "The {} is {} and costs {} euros.",
        {"What colour is the {}?": COLOURS, "How much is the {}?": "4 7 12 15 29 36 58 90"},
    ),
    Topic(
        "Long Beach,Red Rock,Lake View,West End,Stone Bay,Elm Park",
        "{} will be {} until {}.",
        {
            "What will {} be like?": "foggy sunny windy rainy cold mild",
            "When does it change at {}?": DAYS,
        },
    ),
    Topic(
        "Sea Star,Blue Moon,North Wind,Old Glory,White Pearl,Swift",
        "{} carries {} and sails on {}.",
        {
            "What is on board {}?": "coal wheat timber salt oil wool",
            "Which day does {} leave?": DAYS,
        },
    ),
    Topic(
        "A,B,C,K,M,R,T,X",
        "Box {} holds {} and has a {} lid.",
        {
            "What is in box {}?": "nails socks maps candles spoons coins",
            "Which lid does box {} have?": COLOURS,
        },
    ),
]

FIRST = "Ada Ben Cleo Dan Eva Finn Gina Hugo Iris Jon Kim Leo Mia Ned Olga Paul Rosa Sam Tess Vera"
LAST = "Adams Brown Clark Davis Evans Ford Gray Hill Jones King Lane Moore Nash Owen Reed Scott"
FACTS = {
    "city": "Oslo Paris Rome Lima Cairo Tokyo Dublin Madrid Berlin Vienna Boston Delhi",
    "job": "baker nurse pilot farmer dentist teacher lawyer painter tailor doctor chemist driver",
    "pet": "cat dog parrot rabbit turtle horse goat snake duck frog mouse lizard",
}
QUESTIONS = {
    "city": ["Where does {} live?", "Which city is {} in?"],
    "job": ["What is the job of {}?", "What does {} do for a living?"],
    "pet": ["Which pet does {} have?", "What animal does {} own?"],
}


def conversation(rng: random.Random) -> dict:
    """Returns a warm-up example: a question, a call of the tool, its reply, and the answer."""
    topic = rng.choice(WARM_UP_TOPICS)
    subject = rng.choice(topic.subjects.split(","))
    question = rng.choice(list(topic.answers_by_question))
    answers = {key: rng.choice(words.split()) for key, words in topic.answers_by_question.items()}
    call = {"function": {"name": "lookup", "arguments": {"query": subject}}}
    messages = [
        {"role": "user", "content": question.format(subject)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": topic.tool_reply.format(subject, *answers.values())},
        {"role": "assistant", "content": answers[question]},
    ]
    return {"messages": messages, "tools": [TOOL]}


def person(name: str, rng: random.Random) -> dict:
    """Returns a row for RL. The person's details are random, so only the tool can tell them."""
    details = {key: rng.choice(words.split()) for key, words in FACTS.items()}
    asked_key = rng.choice(list(FACTS))
    question = rng.choice(QUESTIONS[asked_key]).format(name)
    return {"question": question, "answer": details[asked_key], "name": name, **details}


def main() -> None:
    rng = random.Random(0)
    lines = [json.dumps(conversation(rng)) + "\n" for _ in range(64)]
    (DATA / "tool_calls.jsonl").write_text("".join(lines))

    rng = random.Random(1)
    all_names = [f"{first} {last}" for first in FIRST.split() for last in LAST.split()]
    people = [person(name, rng) for name in rng.sample(all_names, 160)]
    for file, rows in (("people_train.csv", people[:96]), ("people_test.csv", people[96:])):
        with (DATA / file).open("w", newline="") as out:
            table = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
            table.writeheader()
            table.writerows(rows)


if __name__ == "__main__":
    main()
