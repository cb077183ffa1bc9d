"""Runs the export's commands, and the code that a model card shows."""

import contextlib
import io
import re
import shlex
import sys
from unittest import mock

import pytest

from tinsmith import cli, train

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n{{ persona }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The question is the one in a card's code.
METAL = [{"role": "user", "content": "Name a metal."}, {"role": "assistant", "content": "Tin."}]


def command(*words):
    """Runs `tinsmith`, and returns its exit status or its error message."""
    with (
        mock.patch.object(sys, "argv", ["tinsmith", *map(str, words)]),
        pytest.raises(SystemExit) as stopped,
    ):
        cli.main()
    return stopped.value.code


def export(checkpoint, folder, *flags):
    outcome = command("export", checkpoint, folder, *flags)
    assert outcome == 0, outcome
    return folder


def train_on_chats(base, folder, chats=(METAL,), template=CHATML, **keys):
    """Teaches a tiny model some chats, in a template that is not its own and has a variable."""
    (folder / "chat.jinja").write_text(template)
    config = {
        "model": str(base),
        "method": "sft",
        "steps": 20,
        "batch_size": len(chats),
        "chat_template": str(folder / "chat.jinja"),
        "rollout": {"chat_template_kwargs": {"persona": "Be brief."}},
        "lora": {"rank": 8, "train_unembed": True},
        "optimizer": {"learning_rate": 5e-3},
        "data": {"train": [{"messages": chat} for chat in chats]},
    }
    return train(config | keys, run_dir=str(folder / "run"), progress=False)


def train_on_tokens(base, folder, **keys):
    """Trains for one step on a row that needs no tokenizer, and returns the run's folder."""
    row = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}
    config = {"model": str(base), "method": "sft", "steps": 1, "data": {"train": [row] * 8}}
    return train(config | keys, run_dir=str(folder / "run"), progress=False).run_dir


def code_blocks(folder, language):
    card = (folder / "README.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", card, re.DOTALL | re.MULTILINE)


def card_command(folder, program):
    """Returns the words of the card's first command that runs the program."""
    lines = "".join(code_blocks(folder, "sh")).replace("\\\n", "").splitlines()
    return next(words for words in map(shlex.split, lines) if words[0] == program)


def run_card(folder):
    """Runs the card's Python in the export's folder, and returns its output and its variables."""
    (code,) = code_blocks(folder, "python")
    variables = {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, variables)
    return output.getvalue(), variables
