"""Chooses the response template that reads a chat template's replies, by trying each on some."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tinsmith.chat.detokenize import shared_start
from tinsmith.chat.introspection.dummy_chats import QUESTION, DummyRenderer
from tinsmith.chat.introspection.dummy_replies import (
    FIRST_KEY,
    TOOL_NAME,
    DummyReplies,
    DummyReply,
    write_dummy_replies,
)
from tinsmith.chat.introspection.template_info import TemplateInfo
from tinsmith.chat.messages import REASONING_FIELDS
from tinsmith.chat.reply_parser import THINK
from tinsmith.chat.response_template import (
    TOOL_CALLS,
    RegionEnd,
    RegionStart,
    ResponseTemplate,
    builtin_templates,
)
from tinsmith.chat.special_markers import SpecialMarkers
from tinsmith.core.errors import UserError, error_prefix

logger = logging.getLogger(__name__)

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# Tokenizers join such a last character with what follows, so a prompt should end before it.
_START_OF_NAME_TOKEN = re.compile(r"(?<=\w)[=.:]\Z")
_START_OF_ARGUMENTS_TOKEN = re.compile(r"</?\Z| ?(?<!\w)\{\Z")
# Some chat templates never write reasoning, so they give no such reply of their own.
_UNFINISHED_THOUGHT = DummyReply(prompt=THINK, text="Hm", reasoning="Hm")


@dataclass(frozen=True)
class CallMarkup:
    """What a chat template writes around a call. A text is empty if it did not reveal that."""

    start_of_any: str = ""  # what begins a call of any tool, and no other reply
    start: str = ""  # a call of the dummy tool, as far as it is the same for any arguments
    start_with_arguments: str = ""  # the same, up to the name of its first argument
    end: str = ""  # what ends a call that another follows

    def prefill(self, name: str | None, *, has_arguments: bool = False) -> str:
        """Returns the start of a call of the named tool, or of any tool if `name` is None.

        The text ends where a token usually ends, so that the model can continue it naturally.
        """
        if name is None:
            return self.start_of_any
        start = _START_OF_ARGUMENTS_TOKEN.sub("", self.start)
        if start.endswith(TOOL_NAME) and has_arguments:  # The model could make the name longer.
            start = self.start_with_arguments
        is_quoted = f'"{TOOL_NAME}"' in start
        written_name = json.dumps(name, ensure_ascii=False)[1:-1] if is_quoted else name
        return start.replace(TOOL_NAME, written_name)


@dataclass(frozen=True)
class ReplySyntax:
    """How the replies to one chat template's prompts are read."""

    name: str = ""  # that of one of our response templates, or whose it is
    with_tools: ResponseTemplate | None = None  # None if nothing reads the template's calls
    without_tools: ResponseTemplate | None = None  # None if a reply has no markup at all
    call_markup: CallMarkup = CallMarkup()
    special_markers: SpecialMarkers | None = None

    @property
    def reads_reasoning(self) -> bool:
        return self.without_tools is not None and self.without_tools.has_reasoning

    @property
    def reads_calls(self) -> bool:
        return self.with_tools is not None


def find_reply_syntax(renderer: DummyRenderer, info: TemplateInfo) -> ReplySyntax:
    """Returns the syntax of the user's response template, or the model's own, or one of ours.

    Raises `UserError` if the user's does not read what the chat template writes.
    """
    tokenizer = renderer.tokenizer
    trial = _Trial(renderer, write_dummy_replies(renderer, info))
    if tokenizer.response_template is not None:
        with error_prefix("the response template"):
            template = trial.as_strict_as_possible(ResponseTemplate(tokenizer.response_template))
            trial.check(template)
        return trial.to_syntax("the user's", template)

    # Of those that do equally well, the first is taken.
    candidates = {"": None, **builtin_templates()}
    name = max(candidates, key=lambda each: trial.score(candidates[each]))
    best = candidates[name]
    own = _own_template(trial)
    if own and trial.score(own, is_trusted=True) >= trial.score(best):
        return trial.to_syntax("the model's own", own)
    if best is None:
        return ReplySyntax()
    unused_fields = [] if _reads(best, trial.replies.call) else [TOOL_CALLS]
    if not trial.has_reasoning_of(best):
        unused_fields += REASONING_FIELDS
    return trial.to_syntax(name, best.without(unused_fields))


@dataclass(frozen=True)
class _Trial:
    """Tries response templates on one chat template's replies."""

    renderer: DummyRenderer
    replies: DummyReplies

    def score(
        self, template: ResponseTemplate | None, *, is_trusted: bool = False
    ) -> tuple[bool, ...]:
        """Returns what a template reads, with the most important first.

        One that `is_trusted` needs no sign that the model writes its markup for reasoning.
        """
        replies = self.replies
        has_reasoning = False
        if template and template.has_reasoning:
            has_reasoning = is_trusted or self.has_reasoning_of(template)
        return (
            _reads(template, replies.answer),
            _reads(template, replies.call),
            _reads(template, replies.reasoning),
            _reads(template, replies.two_calls),
            _reads(template, replies.typed_call),
            _reads(template, replies.unfinished_reasoning),
            has_reasoning,
            any(reply.is_read_by(template, to_the_end=True) for reply in replies.answer),
            # A model's own description is often looser or narrower than ours in these ways.
            _reads(template, [_with_punctuated_name(reply) for reply in replies.call]),
            _reads(template, [_quoting_think_tag(reply) for reply in replies.answer]),
            has_reasoning and _reads(template, [_UNFINISHED_THOUGHT]),
            not (template and template.allows_stray_text),
        )

    def has_reasoning_of(self, template: ResponseTemplate) -> bool:
        """Returns whether the chat template writes this markup for reasoning, or only knows it."""
        tags = set(_TAG.findall(self.renderer.tokenizer.chat_template))
        is_mentioned = any(map(template.is_reasoning_marker, tags))
        return is_mentioned or _reads(template, self.replies.reasoning)

    def as_strict_as_possible(self, template: ResponseTemplate) -> ResponseTemplate:
        """Allows stray text in a call only if the template was written to skip some."""
        lenient = ResponseTemplate(template.description, allows_stray_text=True)
        return max(template, lenient, key=self.score)

    def check(self, template: ResponseTemplate) -> None:
        """Raises `UserError` unless the template reads each kind of reply that is written."""
        prompt = self.renderer.render(QUESTION, add_generation_prompt=True)
        if not template.has_anchor_in(prompt):
            raise UserError(
                f"its start_anchor is not in the template's prompt, which ends {prompt[-60:]!r}"
            )
        kinds = {"an answer": self.replies.answer, "reasoning": self.replies.reasoning}
        if template.has_calls:
            kinds |= {"a tool call": self.replies.call, "two tool calls": self.replies.two_calls}
        for kind, replies in kinds.items():
            if replies and not _reads(template, replies):
                raise UserError(
                    f"it does not read {kind} as the chat template writes that: "
                    f"{replies[0].text!r} comes back as {replies[0].parse(template)}"
                )

    def to_syntax(self, name: str, template: ResponseTemplate) -> ReplySyntax:
        tokenizer = self.renderer.tokenizer
        patterns = json.dumps(template.description, ensure_ascii=False).replace("\\", "")
        markers = SpecialMarkers(tokenizer, tokenizer.chat_template + patterns)
        if not template.has_calls:
            return ReplySyntax(name, None, template, special_markers=markers)
        without_tools = template.without([TOOL_CALLS])
        return ReplySyntax(name, template, without_tools, self._call_markup(template), markers)

    def _call_markup(self, template: ResponseTemplate) -> CallMarkup:
        with_argument, _ = _first_call(template, self.replies.call)
        without_arguments, _ = _first_call(template, self.replies.call_without_arguments)
        first_of_two, end = _first_call(template, self.replies.two_calls)
        start_with_arguments = with_argument.partition(FIRST_KEY)[0]
        start = shared_start(start_with_arguments, without_arguments)
        if TOOL_NAME not in start:
            start = ""
        start_of_any = _START_OF_NAME_TOKEN.sub("", start.partition(TOOL_NAME)[0])
        others = [*self.replies.answer, *self.replies.reasoning]
        if any(start_of_any in reply.text for reply in others if not reply.calls):
            start_of_any = ""
        holds_both_calls = first_of_two.count(TOOL_NAME) > with_argument.count(TOOL_NAME)
        # Sampling stops at the end of a call, so that must not also be how reasoning or text ends.
        ends_others = any(end in reply.text for reply in others if not reply.calls)
        end = "" if holds_both_calls or ends_others else end.strip()
        return CallMarkup(start_of_any, start, start_with_arguments, end)


def _own_template(trial: _Trial) -> ResponseTemplate | None:
    """Returns the response template in the tokenizer's files, if it fits the chat template."""
    description = trial.renderer.tokenizer.own_response_template
    if description is None:
        return None
    try:
        template = trial.as_strict_as_possible(ResponseTemplate(description))
        trial.check(template)
    except UserError as error:
        logger.info("The model's own response template is not used: %s.", error)
        return None
    return template


def _with_punctuated_name(reply: DummyReply) -> DummyReply:
    name = "web-2.look_up"
    calls = [replace(call, name=name) for call in reply.calls]
    return replace(reply, text=reply.text.replace(TOOL_NAME, name), calls=calls)


def _quoting_think_tag(reply: DummyReply) -> DummyReply:
    content = f"{reply.content} {THINK} {reply.content}"
    return replace(reply, text=reply.text.replace(reply.content, content), content=content)


def _reads(template: ResponseTemplate | None, replies: Sequence[DummyReply]) -> bool:
    return any(reply.is_read_by(template) for reply in replies)


def _first_call(template: ResponseTemplate, replies: Sequence[DummyReply]) -> tuple[str, str]:
    """Returns the whole text of the first call in a reply that is read, and its closing marker."""
    reply = next((each for each in replies if each.is_read_by(template)), None)
    if reply is None:
        return "", ""
    prefill = template.opened_reasoning(reply.prompt)
    pieces: list[str] = []
    for event in template.scanner().scan(prefill + reply.text, is_final=True):
        if isinstance(event, RegionStart):
            # A call that follows other text may repeat the header that the prompt ends with.
            header = "".join(_TAG.findall(reply.prompt)[-1:])
            pieces = [event.marker.removeprefix(header)] if event.field == TOOL_CALLS else []
        elif pieces and isinstance(event, RegionEnd):
            return "".join(pieces) + event.marker, event.marker
        elif pieces and isinstance(event, str):
            pieces.append(event)
    return "", ""
