"""What a user would write beside a config: rewards, an environment, an advantage and a loss."""

import os
import signal
import threading

ROWS = [{"question": f"Say something {index}", "answer": str(index)} for index in range(8)]


def letters(reply, row):
    """Rewards ASCII letters, which even a tiny random model can learn to write."""
    return sum(letter.isascii() and letter.isalpha() for letter in reply) / 6


def signalling(reply, row):
    """Sends this process the signal named in $SIGNAL, once, at the row whose answer is $AT."""
    if row.answer == os.environ.get("AT"):
        signal_name = os.environ.pop("SIGNAL", None)
        if signal_name:
            os.kill(os.getpid(), getattr(signal, signal_name))
            threading.Event().wait()
    return letters(reply, row)


def unreliable(reply, row):
    """Hangs on row 2, and raises on row 5."""
    if row.answer == "2":
        threading.Event().wait()
    return 1 / (int(row.answer) - 5) * letters(reply, row)


def broken(reply, row):
    raise KeyError("no such column")


class TwoTurns:
    def __init__(self, env_config, extras):
        self.turns = 0
        self.scale = env_config["scale"]

    def init(self, prompt):
        return prompt, {}

    async def step(self, action):
        self.turns += 1
        reward = self.scale * letters(action, None)
        return {
            "observations": [{"role": "user", "content": "More"}],
            "reward": reward,
            "done": self.turns == 2,
        }


def against_the_group(group):
    """An advantage estimator with the wrong sign."""
    mean = sum(each.reward for each in group) / len(group)
    return [mean - each.reward for each in group]


def backwards(ops, logprobs, inputs, config):
    """A policy loss with the wrong sign."""
    return logprobs * inputs["advantages"]
