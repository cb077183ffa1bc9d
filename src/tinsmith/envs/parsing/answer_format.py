"""Finds the format in which a prompt asks for its answer, so that no built-in adds an instruction against it."""

import re
from dataclasses import dataclass

from tinsmith.core.rows import Messages
from tinsmith.envs.base import add_instruction, message_text
from tinsmith.envs.parsing.final_answer import HASHES, JSON_KEY, Tag

_NAME = (
    r"(?:final|my|your)?[_ "
    r"-]?(?:answer|ans|final|solution|result|output|response|code|query|number|letter)"
)
_REASONING = r"think|thought|reason|work|step|scratch|analy|explan|search|sql>|information|tool"
_TAG = re.compile(rf"<({_NAME})>", re.IGNORECASE)
# Each finds a name, and gives the opener and the closer of that name.
_OTHER_TAGS = {
    re.compile(rf"\[({_NAME})\](?=[^\n]{{0,40}}\[/)", re.IGNORECASE): ("[{}]", "[/{}]"),
    re.compile(r"<\|begin_of_(solution|answer|box)\|>"): ("<|begin_of_{}|>", "<|end_of_{}|>"),
    re.compile(r"(?<= )(answer) (?:xml )?tags\b", re.IGNORECASE): ("<{}>", "</{}>"),
    re.compile(
        r"\b(?:put|place|wrap|enclose|give|write) (?:the|your) (?:final "
        r")?(?:answer|number|result|letter|choice) "
        rf"(?:between|inside|within|in) (?:the )?(?:tags? )?[\"'`]?<(?!{_REASONING})(\w+)>",
        re.IGNORECASE,
    ): ("<{}>", "</{}>"),
}
_LABEL = re.compile(
    r"[\"'`\u201c]((?:final )?(?:final|result|solution|ans):) "
    r"?(?:[<\[{$]|[A-Za-z.]{0,12}[\"'`\u201d])"
    r"|^((?:final )?(?:final|result|solution|ans):) ?[<\[{][a-z ]{3,30}[>\]}]",
    re.IGNORECASE | re.MULTILINE,
)
_MARK = re.compile(
    r"\b(?:answer|result) (?:in|inside|within) a box\b|\bbox (?:the|your) (?:final )?answer\b"
    rf"|\\boxed|\bboxed\{{|answer\**:(?!\s*\Z)|{JSON_KEY}"
    r"|\bjson\b[^.\n]{0,60}(?:[\"'`]answer[\"'`]|\b(?:key|field)s?\b[^.\n"
    r"]{0,40}\banswer\b|\banswer (?:key|field))"
    r"|(?:[\"'`\u201c]|: |\b(?:end|finish|conclude)\b[^.\n"
    r"]{0,40})(?:\w+,? )?the (?:\w+ )?answer is\b",
    re.IGNORECASE,
)
_CUE = re.compile(r"answer\**:\s*\Z", re.IGNORECASE)
_VERB = r"\b(?:answer|reply|respond|output|give|return|write|provide|print|state)"
_THING = (
    r"(?:(?:the|a|an|one|your) "
    r")?(?:(?:final|single|correct|numeric|numerical|option|raw|python|sql|sqlite)(?:'s)? )*"
    r"(?:answer|number|integer|letter|word|result|code|query|sql)"
)
_BARE = re.compile(
    rf"{_VERB} (?:(?:with )?(?:only|just|nothing but) (?:with )?{_THING}\b|(?:with )?{_THING} "
    r"(?:only|alone)\b)"
    rf"|\b(?:only|just) {_VERB} (?:with )?{_THING}\b|{_VERB}\b[^.\n]{{0,60}}\bnothing else\b"
    r"|\b(?:answer|reply|respond) (?:with|in) (?:a single|one) (?:word|letter|number)\b"
    rf"|(?:^|(?<=[.?!:] ))(?:just|only) {_THING}(?=,? please|[.,!]|$)"
    rf"|{_VERB}\b[^.\n]{{0,60}}\b(?:no|without(?: any)?) (?:explanations?|other text|extra text)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AnswerFormat:
    """What a prompt says about the place of the answer in a reply."""

    tags: tuple[Tag, ...]  # it goes in one of these
    hashes: bool  # it follows ####
    marked: bool  # it goes in a box or in JSON, or follows "Answer:" or "The answer is"
    bare: bool  # the reply is the answer and nothing else
    bare_code: bool  # the same, said of code. "Print only the number" is about a program's output.
    cued: bool  # a message ends in "Answer:", which invites a reply and says nothing of its form

    @property
    def is_stated(self) -> bool:
        return bool(self.tags) or self.hashes or self.marked or self.bare


def format_of(prompt: Messages) -> AnswerFormat:
    texts = [message_text(message) for message in prompt]
    whole = "\n".join(texts)
    return AnswerFormat(
        tags=_tags_in(whole),
        hashes=HASHES in whole,
        marked=any(map(_MARK.search, texts)),
        bare=bool(_BARE.search(whole)),
        bare_code=any(
            re.search(r"\bcode\b", match[0], re.IGNORECASE) for match in _BARE.finditer(whole)
        ),
        cued=any(map(_CUE.search, texts)),
    )


def with_format(prompt: Messages, instruction: str | None, default: str) -> Messages:
    """Adds the config's `instruction`, or else `default` if the prompt has no format or cue of its own."""
    own = format_of(prompt)
    return add_instruction(prompt, instruction, "" if own.is_stated or own.cued else default)


def _tags_in(text: str) -> tuple[Tag, ...]:
    """Returns the tags and labels that the prompt asks for, with those named for the answer first."""
    names = [
        name
        for name in dict.fromkeys(_TAG.findall(text))
        if "answer" in name.lower() or _is_asked_for(name, text)
    ]
    tags = [Tag(f"<{name}>", f"</{name}>") for name in names]
    for pattern, (opener, closer) in _OTHER_TAGS.items():
        tags += [Tag(opener.format(name), closer.format(name)) for name in pattern.findall(text)]
    tags += [Tag(quoted or shown) for quoted, shown in _LABEL.findall(text)]
    return tuple(sorted(dict.fromkeys(tags), key=lambda tag: "answer" not in tag.opener.lower()))


def _is_asked_for(tag: str, text: str) -> bool:
    """Says whether the prompt names the tag, or shows it around a placeholder, and not around material of its own."""
    placeholder = (
        rf"(?:\W{{0,12}}|[^<]{{0,12}}(?:\.\.\.|\b(?:your|answer|here)\b)[^<]{{0,30}}| and )</{tag}>"
    )
    return re.search(rf"<{tag}>(?:{placeholder}|\W{{0,3}}tags?\b)", text, re.IGNORECASE) is not None
