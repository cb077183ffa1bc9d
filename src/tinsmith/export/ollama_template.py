"""Rewrites a Jinja chat template as the Go template that Ollama needs.

Ollama does not run a GGUF file's own template. Most templates, though, only put fixed text between
the messages, and that text depends on nothing but the roles on its two sides. Dummy conversations
reveal those separators, and longer ones check them. The Go template fails on a conversation that
needs a separator which was not found, so it never builds a prompt that training would not have.
"""

import datetime
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tinsmith.chat.introspection.dummy_chats import CALL, MARK, QUESTION, TOOL, DummyRenderer
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

# The text between two messages, by their roles. The start and the end of a prompt count as roles.
_Separators: TypeAlias = dict[tuple[str, str], str]

_START = "start"
_END = "end"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# Each group of conversations, spelled by their roles, is expressed as a whole or not at all.
_PLAIN_CHATS = ("u", "uau", "uauau")
_SYSTEM_CHATS = ("su", "suau", "suauau")
_OTHER_CHATS = (
    ("au", "auau"),  # Ollama drops the oldest messages of a long chat, so a reply may come first.
    ("sau", "sauau"),
    ("uasu", "suauasuau"),
    ("usu", "suausuau"),
    ("ua", "uaua"),
)
_PADDING = "\n \n"

# Ollama's templates have no function that trims, and no arithmetic. `len (slice . 1)` is the index
# of the last byte.
_TRIM = r"""{{- define "trim" }}
  {{- if not . }}
  {{- else if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trim" slice . 1 }}
  {{- else if eq (slice . (len (slice . 1))) " " "\n" "\t" "\r" }}
    {{- template "trim" slice . 0 (len (slice . 1)) }}
  {{- else }}{{ . }}
  {{- end }}
{{- end }}"""
# Ollama reads the tags around `.Thinking`, and then keeps reasoning out of a reply's content.
_THINK_TAGS = "{{- if false }}<think>{{ .Thinking }}</think>{{ end }}"
# Calling a template that does not exist is an error, which Ollama reports with this name.
_FAIL = '{{ template "this model has no format for messages in this order" . }}'


@dataclass(frozen=True)
class GoTemplate:
    """An Ollama template, with a sentence on each way in which it falls short of the original."""

    source: str
    limits: list[str]


def go_template(tokenizer: Tokenizer, automatic_prefix: str = "") -> GoTemplate:
    """Returns the Go form of a tokenizer's chat template, or raises `UserError` if it has none.

    `automatic_prefix` is the text of a BOS token that Ollama puts before every prompt by itself.
    """
    if not tokenizer.chat_template:
        return GoTemplate("{{ .Prompt }}", [])
    renderer = DummyRenderer(tokenizer)
    separators = _find_separators(renderer, {})
    if not separators:
        raise UserError("the chat template does more than put fixed text between the messages")
    unthinking = _find_separators(renderer, {"enable_thinking": False})
    has_date = "strftime_now" in tokenizer.chat_template
    today = datetime.date.today().isoformat()

    def spell(roles: tuple[str, str], text: str) -> str:
        text = text.removeprefix(automatic_prefix) if roles[0] == _START else text
        parts = text.split(today) if has_date else [text]
        return "{{ currentDate }}".join(map(_literal, parts))

    actions = {}
    for roles, text in separators.items():
        actions[roles] = spell(roles, text)
        if unthinking.get(roles, text) != text:
            switch = "{{ if and $.IsThinkSet (not $.Think) }}"
            otherwise = "{{ else }}" + actions[roles] + "{{ end }}"
            actions[roles] = switch + spell(roles, unthinking[roles]) + otherwise
    trimmed, otherwise_changed = _sort_roles_by_trimming(renderer, separators)
    has_think_tags = "</think>" in tokenizer.chat_template
    source = _write_template(actions, trimmed, _moves_system_message(renderer), has_think_tags)

    limits = []
    if CALL.name in renderer.render(QUESTION, tools=[TOOL]):
        limits.append("It refuses tools, which its templates cannot write as they were trained.")
    if (_START, "system") not in separators:
        limits.append("It refuses a system message.")
    for role in otherwise_changed:
        limits.append(f"It keeps spaces around the {role} message that the chat template changes.")
    if has_date and "currentDate" not in source:
        limits.append("Any date in its prompt stays that of the export.")
    return GoTemplate(source, limits)


def _find_separators(renderer: DummyRenderer, variables: Mapping[str, Any]) -> _Separators:
    """Returns the separators that hold in all dummy chats. There are none if plain chats fail."""
    separators = _extend_separators({}, renderer, _PLAIN_CHATS, variables)
    if not separators:
        return {}
    for chats in (_SYSTEM_CHATS, *_OTHER_CHATS):
        separators = _extend_separators(separators, renderer, chats, variables)
    return separators


def _extend_separators(
    known: _Separators,
    renderer: DummyRenderer,
    chats: tuple[str, ...],
    variables: Mapping[str, Any],
) -> _Separators:
    """Returns `known` with the separators of these chats, or as it is if any of them disagrees."""
    extended = dict(known)
    for chat in chats:
        messages = _dummy_messages(chat)
        rest = renderer.render(*messages, variables=variables, add_generation_prompt=True)
        if messages[0]["role"] == "system" and _moves_system_message(renderer):
            messages = [*messages[1:-1], messages[0], messages[-1]]
        texts = []
        for message in messages:
            before, content, rest = rest.partition(message["content"])
            if not content:
                return known
            texts.append(before)
        for roles, text in zip(_role_pairs(messages), [*texts, rest], strict=True):
            if MARK in text or extended.setdefault(roles, text) != text:
                return known
    return extended


def _moves_system_message(renderer: DummyRenderer) -> bool:
    """Returns whether the system message goes before the last question, as in Mistral's formats."""
    system, *turns = _dummy_messages("suau")
    prompt = renderer.render(system, *turns, add_generation_prompt=True)
    return prompt.find(system["content"]) > prompt.find(turns[1]["content"]) >= 0


def _sort_roles_by_trimming(
    renderer: DummyRenderer, separators: _Separators
) -> tuple[list[str], list[str]]:
    """Returns the roles whose messages are trimmed, and those whose spaces change otherwise."""
    messages = _dummy_messages("suau" if (_START, "system") in separators else "uau")
    plain = renderer.render(*messages, add_generation_prompt=True)
    trimmed = []
    otherwise_changed = []
    for role in dict.fromkeys(message["role"] for message in messages):
        padded_messages = []
        kept = plain
        for message in messages:
            padding = _PADDING if message["role"] == role else ""
            content = padding + message["content"] + padding
            padded_messages.append({**message, "content": content})
            kept = kept.replace(message["content"], content)
        padded = renderer.render(*padded_messages, add_generation_prompt=True)
        if padded == plain:
            trimmed.append(role)
        elif padded != kept:
            otherwise_changed.append(role)
    return trimmed, otherwise_changed


def _dummy_messages(chat: str) -> list[dict[str, str]]:
    """Returns messages whose text would change if a template escaped it or changed its case."""
    return [
        {"role": _ROLES[letter], "content": f'{MARK}{index} "É" <&\n\nEnd{index}'}
        for index, letter in enumerate(chat)
    ]


def _role_pairs(messages: list[dict[str, str]]) -> list[tuple[str, str]]:
    return list(itertools.pairwise([_START, *(message["role"] for message in messages), _END]))


def _write_template(
    actions: Mapping[tuple[str, str], str],
    trimmed: list[str],
    moves_system_message: bool,
    has_think_tags: bool,
) -> str:
    """Returns the Go template, given the action that writes each separator."""
    loop = []
    if moves_system_message:
        loop += [
            '{{- if eq .Role "system" }}{{ continue }}{{ end }}',
            '{{- if and $.System (eq .Role "user") (eq (len (slice $.Messages $index)) 1) }}',
            *_branches(_actions_before("system", actions)),
            '{{- template "trim" $.System }}' if "system" in trimmed else "{{- $.System }}",
            '{{- $previous = "system" }}{{ end }}',
        ]
    between = {}
    for role in _ROLES.values():
        for condition, action in _actions_before(role, actions).items():
            between[f'and ({condition}) (eq .Role "{role}")'] = action
    if (_START, "assistant") not in actions or ("system", "assistant") not in actions:
        # This is a reply whose question Ollama has dropped from a long chat, so it goes too.
        between['and (eq $previous "start" "system") (eq .Role "assistant")'] = "{{ continue }}"
    content = "{{- .Content }}"
    if trimmed:
        is_trimmed = "eq .Role " + " ".join(f'"{role}"' for role in trimmed)
        trim = '{{ template "trim" .Content }}'
        content = "{{- if " + is_trimmed + " }}" + trim + "{{ else }}{{ .Content }}{{ end }}"
    loop += [*_branches(between), content, "{{- $previous = .Role }}"]
    if has_think_tags:
        loop.append(_THINK_TAGS)
    lines = [_TRIM] if trimmed else []
    lines += ['{{- $previous := "start" }}', "{{- range $index, $_ := .Messages }}"]
    lines += [f"  {line}" for line in loop]
    lines += ["{{- end }}", *_branches(_actions_before(_END, actions))]
    return "\n".join(lines)


def _actions_before(role: str, actions: Mapping[tuple[str, str], str]) -> dict[str, str]:
    """Returns the actions that lead up to a role, by their condition on the previous role."""
    return {
        f'eq $previous "{previous}"': action
        for (previous, following), action in actions.items()
        if following == role
    }


def _branches(actions: Mapping[str, str]) -> list[str]:
    """Returns the lines that run the action of the first true condition, and otherwise fail."""
    if not actions:
        return [_FAIL]
    lines: list[str] = []
    for condition, action in actions.items():
        keyword = "else if" if lines else "if"
        lines.append("{{- " + keyword + " " + condition + " }}" + action)
    return [*lines, "{{- else }}" + _FAIL, "{{- end }}"]


def _literal(text: str) -> str:
    """Returns an action that writes the text. No text can end it, or the Modelfile's quotes."""
    if not text:
        return ""
    escapes = {"\n": r"\n", "\\": "\\\\", '"': r"\x22"}
    characters = []
    for character in text:
        plain = character if character.isprintable() else f"\\U{ord(character):08x}"
        characters.append(escapes.get(character, plain))
    return '{{ "' + "".join(characters) + '" }}'
