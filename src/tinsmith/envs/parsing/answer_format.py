"""Finds the format in which a prompt asks for its answer.

The built-ins read the answer from there, and add no instruction that would contradict it.
"""

import re
from dataclasses import dataclass

from tinsmith.core.rows import Messages
from tinsmith.envs.base import add_instruction, message_text
from tinsmith.envs.parsing.final_answer import HASHES, JSON_KEY, Tag

# The name of a tag that may hold the answer.
_ANSWER_TAG_NAME = (
    r"(?:final|my|your)?[_ -]?"
    r"(?:answer|ans|final|solution|result|output|response|code|query|number|letter)"
)
# The start of the name of a tag that holds something else.
_OTHER_TAG_NAME = (
    r"think|thought|reason|work|step|scratch|analy|explan|search|sql>|information|tool"
)
_XML_TAG = re.compile(rf"<({_ANSWER_TAG_NAME})>", re.IGNORECASE)
# Each pattern finds a tag's name, and maps to the templates of that tag's opener and closer.
_OTHER_TAGS = {
    re.compile(rf"\[({_ANSWER_TAG_NAME})\](?=[^\n]{{0,40}}\[/)", re.IGNORECASE): ("[{}]", "[/{}]"),
    re.compile(r"<\|begin_of_(solution|answer|box)\|>"): ("<|begin_of_{}|>", "<|end_of_{}|>"),
    re.compile(r"(?<= )(answer) (?:xml )?tags\b", re.IGNORECASE): ("<{}>", "</{}>"),
    re.compile(
        r"\b(?:put|place|wrap|enclose|give|write) (?:the|your) (?:final )?"
        r"(?:answer|number|result|letter|choice) "
        rf"(?:between|inside|within|in) (?:the )?(?:tags? )?[\"'`]?<(?!{_OTHER_TAG_NAME})(\w+)>",
        re.IGNORECASE,
    ): ("<{}>", "</{}>"),
}
# A label such as "Result:", either quoted or shown before a placeholder.
_LABEL = re.compile(
    r"[\"'`\u201c]((?:final )?(?:final|result|solution|ans):) "
    r"?(?:[<\[{$]|[A-Za-z.]{0,12}[\"'`\u201d])"
    r"|^((?:final )?(?:final|result|solution|ans):) ?[<\[{][a-z ]{3,30}[>\]}]",
    re.IGNORECASE | re.MULTILINE,
)
# A request for a box, for JSON, for "Answer:" or for "The answer is".
_ASKS_FOR_MARK = re.compile(
    r"\b(?:answer|result) (?:in|inside|within) a box\b|\bbox (?:the|your) (?:final )?answer\b"
    rf"|\\boxed|\bboxed\{{|answer\**:(?!\s*\Z)|{JSON_KEY}"
    r"|\bjson\b[^.\n]{0,60}(?:[\"'`]answer[\"'`]|\b(?:key|field)s?\b[^.\n]{0,40}"
    r"\banswer\b|\banswer (?:key|field))"
    r"|(?:[\"'`\u201c]|: |\b(?:end|finish|conclude)\b[^.\n]{0,40})"
    r"(?:\w+,? )?the (?:\w+ )?answer is\b",
    re.IGNORECASE,
)
# A message that ends in "Answer:".
_ANSWER_CUE = re.compile(r"answer\**:\s*\Z", re.IGNORECASE)
_VERB = r"\b(?:answer|reply|respond|output|give|return|write|provide|print|state)"
_ANSWER_NOUN = (
    r"(?:(?:the|a|an|one|your) )?"
    r"(?:(?:final|single|correct|numeric|numerical|option|raw|python|sql|sqlite)(?:'s)? )*"
    r"(?:answer|number|integer|letter|word|result|code|query|sql)"
)
# A request for the answer and nothing else, such as "Reply with only the number".
_ASKS_FOR_BARE_ANSWER = re.compile(
    rf"{_VERB} (?:(?:with )?(?:only|just|nothing but) (?:with )?{_ANSWER_NOUN}\b"
    rf"|(?:with )?{_ANSWER_NOUN} (?:only|alone)\b)"
    rf"|\b(?:only|just) {_VERB} (?:with )?{_ANSWER_NOUN}\b"
    rf"|{_VERB}\b[^.\n]{{0,60}}\bnothing else\b"
    r"|\b(?:answer|reply|respond) (?:with|in) (?:a single|one) (?:word|letter|number)\b"
    rf"|(?:^|(?<=[.?!:] ))(?:just|only) {_ANSWER_NOUN}(?=,? please|[.,!]|$)"
    rf"|{_VERB}\b[^.\n]{{0,60}}\b(?:no|without(?: any)?) (?:explanations?|other text|extra text)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AnswerFormat:
    """What a prompt says about the place of the answer in a reply."""

    tags: tuple[Tag, ...]  # The answer goes in one of these.
    hashes: bool  # The answer follows ####.
    marked: bool  # The answer goes in a box or in JSON, or follows "Answer:" or "The answer is".
    bare: bool  # The reply is the answer and nothing else.
    # The reply is code and nothing else. "Print only the number" is about a program's output.
    bare_code: bool
    cued: bool  # A message ends in "Answer:", which invites a reply but says nothing of its form.

    @property
    def is_stated(self) -> bool:
        """Whether the prompt asks for any format."""
        return bool(self.tags) or self.hashes or self.marked or self.bare


def requested_format(prompt: Messages) -> AnswerFormat:
    """Returns what the prompt's messages say about the format of the answer."""
    texts = [message_text(message) for message in prompt]
    full_text = "\n".join(texts)
    bare_requests = [match[0] for match in _ASKS_FOR_BARE_ANSWER.finditer(full_text)]
    asks_for_bare_code = any(re.search(r"\bcode\b", text, re.IGNORECASE) for text in bare_requests)
    return AnswerFormat(
        tags=_requested_tags(full_text),
        hashes=HASHES in full_text,
        marked=any(map(_ASKS_FOR_MARK.search, texts)),
        bare=bool(bare_requests),
        bare_code=asks_for_bare_code,
        cued=any(map(_ANSWER_CUE.search, texts)),
    )


def add_format_instruction(prompt: Messages, instruction: str | None, default: str) -> Messages:
    """Adds the config's `instruction`, or else `default` if the prompt has no format or cue."""
    requested = requested_format(prompt)
    has_own_format = requested.is_stated or requested.cued
    return add_instruction(prompt, instruction, "" if has_own_format else default)


def _requested_tags(text: str) -> tuple[Tag, ...]:
    """Returns the tags and labels that the prompt asks for, with those named "answer" first."""
    tags = []
    for name in dict.fromkeys(_XML_TAG.findall(text)):
        if "answer" in name.lower() or _asks_for_tag(text, name):
            tags.append(Tag(f"<{name}>", f"</{name}>"))
    for pattern, (opener, closer) in _OTHER_TAGS.items():
        tags += [Tag(opener.format(name), closer.format(name)) for name in pattern.findall(text)]
    tags += [Tag(quoted or shown) for quoted, shown in _LABEL.findall(text)]
    unique_tags = dict.fromkeys(tags)
    return tuple(sorted(unique_tags, key=lambda tag: "answer" not in tag.opener.lower()))


def _asks_for_tag(text: str, name: str) -> bool:
    """Returns whether the prompt calls this a tag, or shows it around a placeholder.

    A prompt may also use such a tag around material of its own, which is no request.
    """
    placeholder = r"(?:\W{0,12}|[^<]{0,12}(?:\.\.\.|\b(?:your|answer|here)\b)[^<]{0,30}| and )"
    pattern = rf"<{name}>(?:{placeholder}</{name}>|\W{{0,3}}tags?\b)"
    return re.search(pattern, text, re.IGNORECASE) is not None
