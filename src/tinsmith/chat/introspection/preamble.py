"""Writes a preamble, the text before a reply's tool calls, for templates that misplace it.

Mistral Nemo's template drops that text, and gpt-oss's shows it as reasoning. Gemma 4's moves it to
after the results and closes the turn, so that the model has no turn to write in. Such a template is
given the calls alone. The first call's name has a mark, which shows where the text belongs.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.core.rows import Messages

# It is all digits, which every Jinja filter leaves alone, and random, so that no message has it.
_MARK = str(9 * 10**20 + secrets.randbelow(10**20))


@dataclass(frozen=True)
class PreambleFormat:
    """How a model writes a preamble: `before`, the text, `after`, and then `call_opener`."""

    call_opener: str  # what the template writes before the name of a reply's first call
    before: str = ""
    after: str = ""

    def render(self, messages: Messages, run_template: Callable[[Messages], str]) -> str:
        """Returns what the template writes for the messages, with each preamble in its place."""
        preambles: list[str] = []
        inputs = []
        for message in messages:
            text = message["content"]
            if not (message.get("tool_calls") and text and isinstance(text, str)):
                inputs.append(message)
                continue
            calls = _with_marked_name(message["tool_calls"], f"{_MARK}{len(preambles):07d}")
            inputs.append({**message, "content": "", "tool_calls": calls})
            preambles.append(self.before + text.strip() + self.after if text.strip() else "")

        def replacement(match: re.Match[str]) -> str:
            opener, number = match.groups()
            # A mark without the opener is in a result, which repeats its call's name.
            return preambles[int(number)] + opener if opener else ""

        pattern = rf"({re.escape(self.call_opener)})?{_MARK}(\d{{7}})"
        rendered = run_template(inputs)
        return re.sub(pattern, replacement, rendered) if preambles else rendered


def _with_marked_name(calls: Sequence[Mapping[str, Any]], mark: str) -> list[Mapping[str, Any]]:
    first, *others = calls
    function = {**first["function"], "name": mark + first["function"]["name"]}
    return [{**first, "function": function}, *others]
