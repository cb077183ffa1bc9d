"""Reads a user's chat template file, and refuses a broken one before any model loads."""

import io
import json
import re
from pathlib import Path

import jinja2

from tinsmith.core.errors import UserError, translate_os_errors

# `transformers` adds this tag to Jinja, so plain Jinja cannot parse it.
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")
# The templates that come with the package, by the names that stand for their files.
_BUILT_IN = {"chatml": Path(__file__).with_name("chatml.jinja")}


def template_path(file: Path) -> Path:
    """Returns the file itself or, if there is none and it is a built-in template's name, that."""
    built_in = _BUILT_IN.get(str(file))
    return built_in if built_in and not file.is_file() else file.expanduser()


def read_template(file: Path, option: str) -> str:
    """Returns the template in a Jinja or JSON file, or the built-in one with that name.

    Errors name the `option` that gave the file.
    """
    label = f"{option} {file}"
    with translate_os_errors(f"{label} cannot be read"):
        content = template_path(file).read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError as error:
        raise UserError(f"{label} cannot be read: {error}") from error
    template = _extract_from_json(text, label)
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        environment.parse(_GENERATION_TAG.sub("", template))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{label}, line {error.lineno}: {error.message}") from error
    if not template.strip():
        raise UserError(f"{label} is empty")
    return template


def _extract_from_json(text: str, label: str) -> str:
    """Returns the template within a file such as `tokenizer_config.json`, or else the text itself.

    JSON is also valid Jinja, so such a file would otherwise be taken for the template.
    """
    try:
        decoded = json.loads(text)
    except ValueError:
        return text
    template = decoded.get("chat_template") if isinstance(decoded, dict) else decoded
    if not isinstance(template, str):
        raise UserError(
            f'{label} is JSON, and has no text as its "chat_template". Name a Jinja file'
        )
    return template
