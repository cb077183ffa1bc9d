"""Finds the format in which a prompt asks for its answer, so that no built-in adds an instruction against it."""

import re
from dataclasses import dataclass

from tinsmith.core.rows import Messages
from tinsmith.envs.base import instructed, text_of
from tinsmith.envs.final_answer import HASHES, JSON_KEY

_TAG = re.compile(
    r"<((?:final|my|your)?[_ -]?(?:answer|ans|final|solution|result|output|response|code|query))>", re.IGNORECASE
)
_MARK = re.compile(
    rf"\\boxed|\bboxed\{{|answer\**:(?!\s*\Z)|{JSON_KEY}|\bjson\b[^.\n]{{0,60}}[\"'`]answer[\"'`]"
    r"|(?:[\"'`\u201c]|: |\b(?:end|finish|conclude)\b[^.\n]{0,40})(?:\w+,? )?the (?:\w+ )?answer is\b",
    re.IGNORECASE,
)
_CUE = re.compile(r"answer\**:\s*\Z", re.IGNORECASE)
_VERB = r"\b(?:answer|reply|respond|output|give|return|write|provide|print|state)"
_THING = (
    r"(?:(?:the|a|an|one|your) )?(?:(?:final|single|correct|numeric|numerical|option|raw|python|sql|sqlite)(?:'s)? )*"
    r"(?:answer|number|integer|letter|word|result|code|query|sql)"
)
_BARE = re.compile(
    rf"{_VERB} (?:(?:with )?(?:only|just|nothing but) (?:with )?{_THING}\b|(?:with )?{_THING} (?:only|alone)\b)"
    rf"|\b(?:only|just) {_VERB} (?:with )?{_THING}\b|{_VERB}\b[^.\n]{{0,60}}\bnothing else\b"
    r"|\b(?:answer|reply|respond) (?:with|in) (?:a single|one) (?:word|letter|number)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AnswerFormat:
    """What a prompt says about the place of the answer in a reply."""

    tags: tuple[str, ...]  # it goes between tags of one of these names
    hashes: bool  # it follows ####
    marked: bool  # it goes in a box or in JSON, or follows "Answer:" or "The answer is"
    bare: bool  # the reply is the answer and nothing else
    bare_code: bool  # the same, said of code. "Print only the number" is about a program's output.
    cued: bool  # a message ends in "Answer:", which invites a reply and says nothing of its form

    @property
    def is_stated(self) -> bool:
        return bool(self.tags) or self.hashes or self.marked or self.bare


def format_of(prompt: Messages) -> AnswerFormat:
    texts = [text_of(message) for message in prompt]
    whole = "\n".join(texts)
    tags = [tag for tag in dict.fromkeys(_TAG.findall(whole)) if "answer" in tag.lower() or _is_asked_for(tag, whole)]
    return AnswerFormat(
        tags=tuple(sorted(tags, key=lambda tag: "answer" not in tag.lower())),
        hashes=HASHES in whole,
        marked=any(map(_MARK.search, texts)),
        bare=bool(_BARE.search(whole)),
        bare_code=any(re.search(r"\bcode\b", match[0], re.IGNORECASE) for match in _BARE.finditer(whole)),
        cued=any(map(_CUE.search, texts)),
    )


def with_format(prompt: Messages, instruction: str | None, default: str) -> Messages:
    """Adds the config's `instruction`, or else `default` if the prompt has no format or cue of its own."""
    own = format_of(prompt)
    return instructed(prompt, instruction, "" if own.is_stated or own.cued else default)


def _is_asked_for(tag: str, text: str) -> bool:
    """Says whether the prompt names the tag, or shows it around a placeholder, and not around material of its own."""
    placeholder = rf"(?:\W{{0,12}}|[^<]{{0,12}}(?:\.\.\.|\b(?:your|answer|here)\b)[^<]{{0,30}}| and )</{tag}>"
    return re.search(rf"<{tag}>(?:{placeholder}|\W{{0,3}}tags?\b)", text, re.IGNORECASE) is not None
