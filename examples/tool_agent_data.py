"""Writes the data of tool_agent.toml and of its warm-up, which share the tool but no question or
answer.
"""

import csv
import json
import random
from pathlib import Path

DATA = Path(__file__).parent / "data"

COLOURS = "red green blue white grey yellow pink brown"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOL = {
    "type": "function",
    "function": {"name": "lookup", "description": "Finds a record.", "parameters": PARAMETERS},
}
# What the tool may be asked about, its reply, and the question on each gap in that.
WARM_UP = [
    ("lamp,desk,rug,vase,clock,sofa,kettle,mirror",
     "The {} is {} and costs {} euros.",
     {"What colour is the {}?": COLOURS, "How much is the {}?": "4 7 12 15 29 36 58 90"}),
    ("Long Beach,Red Rock,Lake View,West End,Stone Bay,Elm Park",
     "{} will be {} until {}.",
     {"What will {} be like?": "foggy sunny windy rainy cold mild", "When does it change at {}?": DAYS}),
    ("Sea Star,Blue Moon,North Wind,Old Glory,White Pearl,Swift",
     "{} carries {} and sails on {}.",
     {"What is on board {}?": "coal wheat timber salt oil wool", "Which day does {} leave?": DAYS}),
    ("A,B,C,K,M,R,T,X",
     "Box {} holds {} and has a {} lid.",
     {"What is in box {}?": "nails socks maps candles spoons coins", "Which lid does box {} have?": COLOURS}),
]  # fmt: skip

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


def conversation(draw: random.Random) -> dict:
    subjects, reply, questions = draw.choice(WARM_UP)
    subject, question = draw.choice(subjects.split(",")), draw.choice(list(questions))
    facts = {each: draw.choice(values.split()) for each, values in questions.items()}
    call = {"function": {"name": "lookup", "arguments": {"query": subject}}}
    messages = [
        {"role": "user", "content": question.format(subject)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": reply.format(subject, *facts.values())},
        {"role": "assistant", "content": facts[question]},
    ]
    return {"messages": messages, "tools": [TOOL]}


def person(name: str, draw: random.Random) -> dict:
    """The facts are drawn at random, so only the tool can tell them."""
    facts = {key: draw.choice(values.split()) for key, values in FACTS.items()}
    asked = draw.choice(list(FACTS))
    return {
        "question": draw.choice(QUESTIONS[asked]).format(name),
        "answer": facts[asked],
        "name": name,
        **facts,
    }


def main() -> None:
    draw = random.Random(0)
    (DATA / "tool_calls.jsonl").write_text(
        "".join(json.dumps(conversation(draw)) + "\n" for _ in range(64))
    )
    draw = random.Random(1)
    names = draw.sample(
        [f"{first} {last}" for first in FIRST.split() for last in LAST.split()], 160
    )
    people = [person(name, draw) for name in names]
    for file, rows in (("people_train.csv", people[:96]), ("people_test.csv", people[96:])):
        with (DATA / file).open("w", newline="") as out:
            table = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
            table.writeheader()
            table.writerows(rows)


if __name__ == "__main__":
    main()
