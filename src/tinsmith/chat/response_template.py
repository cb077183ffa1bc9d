"""A family's markup for reasoning and tool calls, as data in `transformers`' response templates.

Those of the families that we know are the files in `response_templates/`.
"""

import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tinsmith.chat.messages import REASONING_FIELDS
from tinsmith.chat.tool_calls import (
    ParameterSchemas,
    ToolCall,
    json_end,
    load_json,
    to_standard_json,
    to_tool_call,
    typed,
)
from tinsmith.core.errors import UserError, error_prefix, translate_os_errors

if TYPE_CHECKING:
    from tinsmith.chat.regions import RegionScanner

CONTENT = "content"
TOOL_CALLS = "tool_calls"
# It is put inside a marker that the model spelled as ordinary text. No decoded text has one.
ESCAPE = "\udfff"

_FOLDER = Path(__file__).parent / "response_templates"
_LONGEST_OPENER = 80


@dataclass(frozen=True)
class RegionStart:
    """The marker that opens a field's region."""

    field: str
    marker: str


@dataclass(frozen=True)
class RegionEnd:
    """The end of the open region. It is open-ended if the reply ended before its marker."""

    marker: str
    captures: Mapping[str, str]  # what the named groups of the markers' patterns matched
    is_open_ended: bool


# A string is text, of the open region if there is one.
RegionEvent: TypeAlias = RegionStart | RegionEnd | str


class ResponseTemplate:
    """A valid response template. Creating one raises `UserError` if the description is not.

    With `allows_stray_text`, a call's text outside its arguments' tags is skipped, as
    `transformers` does. Otherwise it makes the call malformed.
    """

    def __init__(self, description: Mapping[str, Any], *, allows_stray_text: bool = False) -> None:
        from tinsmith.chat.regions import load_response_template

        self.description = description
        self.allows_stray_text = allows_stray_text
        try:
            self._compiled = load_response_template(dict(description))
        except (ValueError, TypeError) as error:
            raise UserError(str(error)) from None
        self._fields = self._compiled.fields
        self._check_fields()
        reasoning_names = [name for name in REASONING_FIELDS if name in self._fields]
        self._reasoning = self._fields[reasoning_names[0]] if reasoning_names else None
        self._calls = self._fields.get(TOOL_CALLS)

    @property
    def has_reasoning(self) -> bool:
        return self._reasoning is not None

    @property
    def has_calls(self) -> bool:
        return self._calls is not None

    @property
    def reasoning_closer(self) -> str:
        """The text that ends the reasoning, or "" if only a pattern describes it."""
        literals = self._reasoning.close_literals if self._reasoning else None
        return literals[0] if literals else ""

    def without(self, names: Collection[str]) -> "ResponseTemplate":
        """Returns the template without these fields, whose markup is then ordinary content."""
        fields = self.description["fields"]
        kept = {name: field for name, field in fields.items() if name not in names}
        description = {**self.description, "fields": kept or {CONTENT: {}}}
        return ResponseTemplate(description, allows_stray_text=self.allows_stray_text)

    def scanner(self) -> "RegionScanner":
        """Returns a scanner for one reply."""
        from tinsmith.chat.regions import RegionScanner

        return RegionScanner(self._compiled)

    def separator(self, field: str) -> str:
        """Returns the text that joins a field's regions, if a reply has several."""
        return self._fields[field].join or ""

    def has_anchor_in(self, prompt: str) -> bool:
        """Returns whether a prompt has the text after which `transformers` looks for the reply."""
        return bool(self._compiled.start_anchor_re.search(prompt))

    def opened_reasoning(self, prompt: str) -> str:
        """Returns the reasoning's opener and any whitespace that a prompt ends with, or else ""."""
        if self._reasoning is None:
            return ""
        end = len(prompt.rstrip())
        # The shortest ending is taken, since an opener may also match what leads up to it.
        for start in reversed(range(max(end - _LONGEST_OPENER, 0), end)):
            match = self._reasoning.open_re.match(prompt[start:])
            if match and start + match.end() >= end:
                return prompt[start:]
        return ""

    def closes_reasoning(self, text: str) -> bool:
        """Returns whether the text holds a marker that ends the reasoning."""
        return bool(self._reasoning and self._reasoning.close_re.search(text))

    def is_reasoning_marker(self, text: str) -> bool:
        """Returns whether the text opens or closes the reasoning, and no other field."""
        content = self._fields.get(CONTENT)
        if not self._reasoning or (content and content.close_re and content.close_re.match(text)):
            return False
        patterns = (self._reasoning.open_re, self._reasoning.close_re)
        return any(pattern.fullmatch(text) for pattern in patterns)

    def end_of_calls(self, body: str) -> int:
        """Returns where the calls end in their region's text.

        A format with no closing marker, such as Mistral's, may go on with content after the JSON.
        """
        field = self._calls
        assert field is not None
        has_closer = field.close_re and not field.close_re.pattern.startswith("(?=")
        return len(body) if has_closer or field.content != "json" else json_end(body)

    def end_of_first_call(self, body: str) -> int:
        """Returns where the first call ends in its region's text, which may be a list of them."""
        assert self._calls is not None
        if self._calls.content == "json" and body.lstrip().startswith("["):
            return json_end(body, body.index("[") + 1)
        return self.end_of_calls(body)

    def parse_calls(
        self, body: str, captures: Mapping[str, str], schemas: ParameterSchemas
    ) -> list[ToolCall]:
        """Parses the text between a call's markers, or raises `ValueError` with what is wrong."""
        from tinsmith.chat.regions import process_field

        field = self._calls
        assert field is not None
        if "name" in field.open_re.groupindex and not captures.get("name"):
            raise ValueError("it does not begin with a tool's name")
        if field.content == "json":
            quotes = field.content_args.get("string_delims", [])
            if quotes or field.content_args.get("unquoted_keys"):
                body = to_standard_json(body, quotes)
            body = json.dumps(load_json(body.replace(ESCAPE, "")))
            field = replace(field, content_args={})
        elif field.content == "xml-inline" and not self.allows_stray_text:
            _refuse_stray_text(body, field.content_args["tag_pattern"])
        try:
            value = process_field(body, field, dict(captures))
            value = load_json(json.dumps(value, ensure_ascii=False).replace(ESCAPE, ""))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = str(error).replace(ESCAPE, "").partition("\n")[0]
            raise ValueError(f"it cannot be read: {problem[:200]}") from None
        if value == []:
            raise ValueError("it is an empty list")
        calls = [to_tool_call(each) for each in (value if isinstance(value, list) else [value])]
        # These parsers give each argument as bare text, unless another parser reads the values.
        has_bare_values = field.content in ("xml-inline", "kv-lines") and not (
            field.content_args.keys() & {"value_parser", "value_parser_by"}
        )
        return [typed(call, schemas) for call in calls] if has_bare_values else calls

    def _check_fields(self) -> None:
        """Raises `UserError` for what `transformers` accepts, but a chat reply has no place for."""
        known_names = (CONTENT, *REASONING_FIELDS, TOOL_CALLS)
        if sum(name in self._fields for name in REASONING_FIELDS) > 1:
            raise UserError(f"only one of {', '.join(REASONING_FIELDS)} can be among its fields")
        for name, field in self._fields.items():
            if name not in known_names:
                raise UserError(f"its field {name!r} is not one of {', '.join(known_names)}")
            if name != CONTENT and field.open_re is None:
                raise UserError(f"its field {name} needs an open or an open_pattern")
            if name in REASONING_FIELDS and field.close_re is None:
                raise UserError(f"its field {name} needs a close or a close_pattern")
            if name != TOOL_CALLS and (field.content != "text" or field.transform is not None):
                raise UserError(f"its field {name} is streamed, so it is text with no transform")
            if not isinstance(field.content_args, dict):
                raise UserError(f"the content_args of its field {name} must be an object")
            if field.content == "json":
                _check_string_delims(field.content_args.get("string_delims", []))
            if field.content == "xml-inline":
                _check_tag_pattern(field.content_args.get("tag_pattern"))


@functools.cache
def builtin_templates() -> Mapping[str, ResponseTemplate]:
    """Returns our response templates by name, with the commonest first."""
    files = sorted(_FOLDER.glob("*.json"), key=lambda file: (file.stem != "hermes", file.stem))
    return {file.stem: ResponseTemplate(json.loads(file.read_bytes())) for file in files}


def read_response_template(file: Path, option: str) -> dict[str, Any]:
    """Returns the valid description in a JSON file, which may be a `tokenizer_config.json`.

    Errors name the `option` that gave the file.
    """
    label = f"{option} {file}"
    with translate_os_errors(f"{label} cannot be read"):
        data = file.expanduser().read_bytes()
    with error_prefix(label):
        try:
            content = load_json(data.decode(json.detect_encoding(data)))
        except ValueError as error:
            raise UserError(str(error)) from None
        description = content.get("response_template", content) if type(content) is dict else None
        if not isinstance(description, dict) or "fields" not in description:
            raise UserError('it is not a JSON object with "fields", or a "response_template"')
        ResponseTemplate(description)
    return description


def _check_string_delims(pairs: Any) -> None:
    def is_pair(pair: Any) -> bool:
        is_two = isinstance(pair, list | tuple) and len(pair) == 2
        return is_two and all(isinstance(quote, str) and quote for quote in pair)

    if not isinstance(pairs, list | tuple) or not all(map(is_pair, pairs)):
        raise UserError("its string_delims must be a list of pairs of an opener and a closer")


def _check_tag_pattern(pattern: Any) -> None:
    import regex

    try:
        groups = regex.compile(pattern).groupindex if isinstance(pattern, str) else {}
    except regex.error as error:
        raise UserError(f"its tag_pattern is no regular expression: {error}") from None
    if not {"key", "value"} <= groups.keys():
        raise UserError("xml-inline needs a tag_pattern with the named groups key and value")


def _refuse_stray_text(body: str, tag_pattern: str) -> None:
    """Raises `ValueError` if a call has text that is part of no argument, such as half of one."""
    import regex

    stray_text = regex.sub(tag_pattern, "", body, flags=regex.DOTALL).replace(ESCAPE, "").strip()
    if stray_text:
        excerpt = json.dumps(stray_text[:80], ensure_ascii=False)
        raise ValueError(f"an argument or a closing tag is wrong or missing, from {excerpt} on")
