"""The script that records a program's whole plan for the guessing game, inside the sandbox.

It holds no secret. It plays the program again and again, each time along another path through the
answers that are still possible. For each range of numbers that can be left, it prints the guesses
that the program then makes, up to the first inside the range.
"""

import json
import operator
import os
import random
import sys
from types import CodeType
from typing import Any

STARTED = "the program starts here\n"
MAX_QUERIES_PER_NUMBER = 2  # A game may take this many queries for each number in its range.


class GameOver(BaseException):
    """Stops a program that asks on after it has won, even through its `except Exception`."""


class Game:
    """One run of the program, in which `ask` stands in for the keeper of the secret.

    The game repeats the `past` guesses and answers, which leave the range from `low` to `high`.
    It then calls the first guess in that range correct.
    """

    def __init__(self, size: int, past: list[tuple[int, str]], low: int, high: int) -> None:
        self.size = size
        self.past = past
        self.low = low
        self.high = high
        self.asked: list[tuple[int, str]] = []
        self.won = False

    def ask(self, guess: int) -> str:
        """Answers one of the program's guesses."""
        if self.won:
            raise GameOver
        guess = operator.index(guess)
        num_queries = len(self.asked)
        if num_queries >= MAX_QUERIES_PER_NUMBER * self.size:
            sys.exit(f"it made {num_queries} queries and did not find {self.low}")
        if num_queries < len(self.past):
            earlier_guess, answer = self.past[num_queries]
            if guess != earlier_guess:
                sys.exit("it makes other guesses when it is given the same answers again")
        elif guess < self.low:
            answer = "higher"
        elif guess > self.high:
            answer = "lower"
        else:
            answer = "correct"
            self.won = True
        self.asked.append((guess, answer))
        return answer

    def play(self, code: CodeType) -> None:
        """Runs the program until it wins, and exits with the cause if it does not."""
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
    """Plays every game of the request on standard input, and prints the plan."""
    request = json.load(sys.stdin)
    report = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.write(2, STARTED.encode())
    code = compile(request["program"], "solution.py", "exec")
    size = request["size"]
    plan = {}
    games = [Game(size, [], 1, size)]
    while games:
        game = games.pop()
        game.play(code)
        plan[f"{game.low}-{game.high}"] = [guess for guess, _ in game.asked[len(game.past) :]]
        # Had the winning guess been wrong, the secret would be above or below it.
        *before, (last, _) = game.asked
        for answer, low, high in (("higher", last + 1, game.high), ("lower", game.low, last - 1)):
            if low <= high:
                games.append(Game(size, [*before, (last, answer)], low, high))
    json.dump(plan, report)
    report.close()
    os._exit(0)


if __name__ == "__main__":
    main()
