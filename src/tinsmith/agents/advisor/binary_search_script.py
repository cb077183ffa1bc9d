"""A script that draws out a program's whole plan for a guessing game, inside the sandbox. It holds no secret.

It plays the program again and again, taking each time another way through the answers that are still possible. For
each range of numbers that can be left, it prints the guesses that the program then makes, up to one inside the range.
"""

import json
import operator
import os
import random
import sys
from types import CodeType
from typing import Any

STARTED = "the program starts here\n"
PATIENCE = 2  # a game may take this many queries for each number


class Stop(BaseException):
    """Ends a game. It passes through a program's `except Exception`."""


class Game:
    """It repeats the `past` guesses and answers, which leave `low` to `high`, and calls the next guess there right."""

    def __init__(self, size: int, past: list[tuple[int, str]], low: int, high: int) -> None:
        self.size, self.past, self.low, self.high = size, past, low, high
        self.asked: list[tuple[int, str]] = []
        self.won = False

    def ask(self, guess: int) -> str:
        if self.won:
            raise Stop
        guess, turn = operator.index(guess), len(self.asked)
        if turn >= PATIENCE * self.size:
            sys.exit(f"it made {turn} queries and did not find {self.low}")
        if turn < len(self.past):
            earlier, answer = self.past[turn]
            if guess != earlier:
                sys.exit("it makes other guesses when it is given the same answers again")
        else:
            self.won = self.low <= guess <= self.high
            answer = "correct" if self.won else "higher" if guess < self.low else "lower"
        self.asked.append((guess, answer))
        return answer

    def play(self, code: CodeType) -> None:
        random.seed(0)
        scope: dict[str, Any] = {"__name__": "solution"}
        try:
            exec(code, scope)
            if "search" not in scope:
                sys.exit("it defines no function search")
            scope["search"](self.size, self.ask)
        except BaseException:
            if not self.won:
                raise
        if not self.won:
            sys.exit(f"it gave up and did not find {self.low}")


def main() -> None:
    request = json.load(sys.stdin)
    report = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.write(2, STARTED.encode())
    code, size = compile(request["program"], "solution.py", "exec"), request["size"]
    plan, games = {}, [Game(size, [], 1, size)]
    while games:
        game = games.pop()
        game.play(code)
        plan[f"{game.low}-{game.high}"] = [guess for guess, _ in game.asked[len(game.past) :]]
        *before, (last, _) = game.asked
        for answer, low, high in (("higher", last + 1, game.high), ("lower", game.low, last - 1)):
            if low <= high:
                games.append(Game(size, [*before, (last, answer)], low, high))
    json.dump(plan, report)
    report.close()
    os._exit(0)


if __name__ == "__main__":
    main()
