"""Finds the added tokens that delimit turns and roles, as opposed to the markup that belongs within a message."""

import re

from tinsmith.chat.introspection import dummy_chats
from tinsmith.core.protocols import AddedToken

# A model knows its family's delimiters even where the template in use never writes them.
_WELL_KNOWN = re.compile(
    r"""
    <\|(
        (start|end)oftext | (begin|end)_of_text | im_(start|end|sep) | eo[tm](_id)?
        | (start|end)_header_id | header_(start|end) | (start|end)_of_role
        | start | end | message | channel | return | call
        | system | user | assistant | observation | /?tool
    )\|>
    | <(start|end)_of_turn> | <\|turn> | <turn\|>
    | \[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_RESULTS)\]
    | <\uff5c(System|User|Assistant|(begin|end)▁of▁sentence|tool▁outputs?▁(begin|end))\uff5c>
    """,
    re.VERBOSE,
)
# Templates write these around plain turns too, but so does a message's author: reasoning, calls and their results.
_MARKUP = re.compile(
    r"think|thought|reason|tool.?call|tool.?sep|function|</?tool_response>|</?tools>|<\|channel>|<channel\|>",
    re.IGNORECASE,
)


def find_delimiters(prober: dummy_chats.Prober) -> dict[int, str]:
    """Returns the text of each delimiter by its id, whether or not the tokenizer flags it as special."""
    added = prober.tokenizer.added_tokens
    written = {token for token in _around_messages(prober) if _can_delimit(added[token])}
    return {
        token: each.text
        for token, each in added.items()
        if token in written or each.is_bos_or_eos or _WELL_KNOWN.fullmatch(each.text)
    }


def _around_messages(prober: dummy_chats.Prober) -> set[int]:
    """Returns the added tokens that the template writes before or after a message of each role."""
    chat = [dummy_chats.QUESTION, dummy_chats.ANSWER, dummy_chats.QUESTION]
    texts = [
        prober.render(*chat, add_generation_prompt=True),
        prober.render(*chat, dummy_chats.ANSWER),
        prober.render(dummy_chats.SYSTEM, dummy_chats.QUESTION, add_generation_prompt=True),
        prober.render(
            {**dummy_chats.SYSTEM, "role": "developer"},
            dummy_chats.QUESTION,
            add_generation_prompt=True,
        ),
    ]
    found = {token for text in texts for token in prober.added_tokens(text)}

    # The markup of a call comes before its result, and is told apart by being there without one.
    calling = prober.render(dummy_chats.QUESTION, dummy_chats.CALLING, tools=[dummy_chats.TOOL])
    answered = prober.render(
        dummy_chats.QUESTION,
        dummy_chats.CALLING,
        dummy_chats.RESULT,
        dummy_chats.ANSWER,
        tools=[dummy_chats.TOOL],
    )
    after_arguments = prober.added_tokens(calling.partition(dummy_chats.MARK)[2])
    around_result = set(prober.added_tokens(answered)) - set(prober.added_tokens(calling))
    return found | around_result | set(after_arguments[-1:])


def _can_delimit(token: AddedToken) -> bool:
    """Vocabularies also add white space and plain words, which a template writes as any other text."""
    if not token.text.strip() or _MARKUP.search(token.text):
        return False
    return token.special or (
        not token.text.lstrip()[0].isalnum() and any(map(str.isalpha, token.text))
    )
