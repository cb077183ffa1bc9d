"""Makes the table of chat formats in docs/models.md. Run it as `python -m manual.chat_formats`.

Each cell says whether Tinsmith accepts a conversation with that feature, under a real template.
"""

import collections
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manual.trl_templates import SOURCES, tokenizer_of
from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.template import get_chat_template
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Conversation
from tinsmith.trainer.data.loss_masks import tokenise

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_TABLE = re.compile(r"(?<=python -m manual.chat_formats`. -->\n\n)(\|.*\n)*")
_REVISION = re.compile(r"_v\d+$")

_PROPERTIES = {"city": {"type": "string", "description": "A city."}}
_PROPERTIES["days"] = {"type": "integer", "description": "How far ahead."}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Gives a forecast.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["city"]},
        },
    }
    for name in ("get_weather", "get_tides")
]
_ARGUMENTS = [{"city": 'São "Paulo"', "days": 3}, {"city": "12"}]
SYSTEM = {"role": "system", "content": "Be brief."}


@dataclass(frozen=True)
class Support:
    """What Tinsmith can do with one template. A refusal is its message, and "" is acceptance."""

    # The variables that turn thinking on, if the template needs any.
    variables: Mapping[str, Any]
    reasoning: str
    tools: str
    text_beside_call: str
    two_calls: str
    # Set where calls can be trained, and a reply's calls cannot be read.
    reading_calls: str


def exchange(*, reasoning: str = "", text: str = "", calls: int = 0) -> list[dict[str, Any]]:
    """Returns a question, a reply with these parts, and the result of each of its calls."""
    reply: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        reply["reasoning_content"] = reasoning
    results = []
    for index in range(calls):
        name = TOOLS[index]["function"]["name"]
        call_id = f"call0000{index}"
        function = {"name": name, "arguments": _ARGUMENTS[index]}
        call = {"id": call_id, "type": "function", "function": function}
        reply.setdefault("tool_calls", []).append(call)
        content = f"Result {index}"
        results.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": content})
    return [{"role": "user", "content": "Can I sail?"}, reply, *results]


@functools.cache
def support_of(name: str) -> Support:
    """Tries each feature on a template, and returns which of them Tinsmith refuses."""
    tokenizer = tokenizer_of(name)
    template = get_chat_template(tokenizer)

    def refusal(variables: Mapping[str, Any], **parts: Any) -> str:
        tools = TOOLS if parts.get("calls") else []
        messages = [SYSTEM, *exchange(**parts)] if tools else exchange(**parts)
        try:
            tokenise(Conversation(messages, tools), tokenizer, train_on="all", variables=variables)
            if tools:
                template.render(*parse_conversation(messages, tools), variables=variables)
        except UserError as error:
            return str(error)
        return ""

    variables = {}
    reasoning = refusal({}, reasoning="Hm.", text="Yes.")
    for switch in ("enable_thinking", "thinking"):
        if reasoning and not refusal({switch: True}, reasoning="Hm.", text="Yes."):
            variables = {switch: True}
            reasoning = ""
    try:
        template.reply_format(parse_conversation([], TOOLS)[1])
        reading_calls = ""
    except UserError as error:
        reading_calls = str(error)
    return Support(
        variables=variables,
        reasoning=reasoning,
        tools=refusal(variables, calls=1),
        text_beside_call=refusal(variables, text="I will look.", calls=1),
        two_calls=refusal(variables, calls=2),
        reading_calls=reading_calls,
    )


def cells_of(name: str) -> tuple[str, ...]:
    """Returns a template's cells: its format, reasoning, tools, text beside a call, two calls."""
    support = support_of(name)
    template = get_chat_template(tokenizer_of(name))
    reasoning = "refused" if support.reasoning else "yes"
    for switch in support.variables:
        reasoning = f"with `{switch}`"
    if support.tools:
        return "", reasoning, "refused", "", ""
    tools = "in the system message" if template.info.example_call else "yes"
    if support.reading_calls:
        tools = "SFT only"
    return (
        "" if support.reading_calls else f"`{template.reply_syntax.name}`",
        reasoning,
        tools,
        "refused" if support.text_beside_call else "yes",
        "refused" if support.two_calls else "yes",
    )


def table() -> str:
    """Returns the table, in which templates with the same cells share a row."""
    rows = collections.defaultdict(list)
    for name in SOURCES:
        rows[cells_of(name)].append(name)
    lines = [
        "| Templates | Format of calls | Reasoning | Tools | Text beside a call | Two calls |",
        "|---|---|---|---|---|---|",
    ]
    for cells in sorted(rows, key=lambda cells: (not cells[0], cells[0], cells[2], rows[cells])):
        lines.append(f"| {' | '.join([_listed(rows[cells]), *cells])} |")
    return "".join(f"{line}\n" for line in lines)


def page() -> str:
    return _TABLE.sub(lambda _: table(), PAGE.read_text())


def _listed(names: list[str]) -> str:
    """Lists the names, with one name for a template whose revisions are all among them."""
    elsewhere = {_REVISION.sub("", name) for name in SOURCES.keys() - names}
    shortened = []
    for name in names:
        family = _REVISION.sub("", name)
        shortened.append(name if family in elsewhere else family)
    return ", ".join(dict.fromkeys(shortened))


if __name__ == "__main__":
    PAGE.write_text(page())
