"""Finds a tokenizer's delimiters: the added tokens that separate turns and roles.

`<|im_end|>`, BOS and EOS are delimiters. Markup that belongs within a message, such as `<think>`
or `<tool_call>`, is not.
"""

import re

from tinsmith.chat.introspection.dummy_chats import (
    ANSWER,
    CALL_MESSAGE,
    QUESTION,
    RESULT_MESSAGE,
    SYSTEM,
    TOOL,
    DummyRenderer,
    after_mark,
)
from tinsmith.core.protocols import AddedToken

# A model knows its family's delimiters even if the template in use never writes them.
_WELL_KNOWN_DELIMITER = re.compile(
    r"""
    <\|(
        (start|end)oftext | (begin|end)_of_text | im_(start|end|sep) | eo[tm](_id)?
        | (start|end)_header_id | header_(start|end) | (start|end)_of_role
        | start | end | message | channel | constrain | return | call
        | system | user | assistant | observation | /?tool
    )\|>
    | <(start|end)_of_turn> | <\|turn> | <turn\|> | <\|"\|>
    | \[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_RESULTS)\]
    | <\uff5c(System|User|Assistant|(begin|end)▁of▁sentence|tool▁outputs?▁(begin|end))\uff5c>
    """,
    re.VERBOSE,
)
# The markup of reasoning, tool calls and tool results. Some templates write it around plain turns
# too, but it is never a delimiter, because a message's author may also write it.
_MESSAGE_MARKUP = re.compile(
    r"think|thought|reason|tool.?call|tool.?sep|function"
    r"|</?tool_response>|</?tools>|<\|channel>|<channel\|>",
    re.IGNORECASE,
)


def find_delimiters(renderer: DummyRenderer) -> dict[int, str]:
    """Returns each delimiter's text by token id, whether or not it is flagged as special."""
    around_messages = _tokens_around_messages(renderer)
    delimiters = {}
    for token_id, token in renderer.tokenizer.added_tokens.items():
        is_from_template = token_id in around_messages and _can_be_delimiter(token)
        if is_from_template or token.is_bos_or_eos or _WELL_KNOWN_DELIMITER.fullmatch(token.text):
            delimiters[token_id] = token.text
    return delimiters


def _tokens_around_messages(renderer: DummyRenderer) -> set[int]:
    """Returns the added tokens that the template writes before or after a message of any role."""
    developer = {**SYSTEM, "role": "developer"}
    plain_chats = [
        renderer.render(QUESTION, ANSWER, QUESTION, add_generation_prompt=True),
        renderer.render(QUESTION, ANSWER, QUESTION, ANSWER),
        renderer.render(SYSTEM, QUESTION, add_generation_prompt=True),
        renderer.render(developer, QUESTION, add_generation_prompt=True),
    ]
    tokens = {token for text in plain_chats for token in renderer.added_tokens_in(text)}

    # A chat with only a tool call has the call's markup, so the tokens that a result adds to that
    # chat are the ones around the result.
    call_only = renderer.render(QUESTION, CALL_MESSAGE, tools=[TOOL])
    with_result = renderer.render(QUESTION, CALL_MESSAGE, RESULT_MESSAGE, ANSWER, tools=[TOOL])
    call_tokens = set(renderer.added_tokens_in(call_only))
    tokens |= set(renderer.added_tokens_in(with_result)) - call_tokens

    # The last token after the call's arguments ends the turn.
    after_arguments = renderer.added_tokens_in(after_mark(call_only))
    tokens.update(after_arguments[-1:])
    return tokens


def _can_be_delimiter(token: AddedToken) -> bool:
    """Returns False for markup, and for the whitespace and plain words that vocabularies add."""
    text = token.text.strip()
    if not text or _MESSAGE_MARKUP.search(token.text):
        return False
    looks_like_tag = not text[0].isalnum() and any(map(str.isalpha, text))
    return token.special or looks_like_tag
