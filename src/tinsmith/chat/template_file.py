"""Reads a chat template that a user names, and refuses a broken one before any model loads."""

import io
import json
import re
from pathlib import Path

import jinja2

from tinsmith.core.errors import UserError


def read_template(file: Path, option: str) -> str:
    try:
        content = file.expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        text = _unwrapped(text, f"{option} {file}")
        standard = re.sub(
            r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", text
        )  # a tag that `transformers` adds
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(standard)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{option} {file} cannot be read: {getattr(error, 'strerror', error)}"
        ) from error
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{option} {file}, line {error.lineno}: {error.message}") from error
    if not text.strip():
        raise UserError(f"{option} {file} is empty")
    return text


def _unwrapped(text: str, where: str) -> str:
    """Takes the template out of `chat_template.json` or `tokenizer_config.json`, which would pass for Jinja too."""
    try:
        decoded = json.loads(text)
    except ValueError:
        return text
    template = decoded.get("chat_template") if isinstance(decoded, dict) else decoded
    if not isinstance(template, str):
        raise UserError(
            f'{where} is JSON, and has no text as its "chat_template". Name a Jinja file'
        )
    return template
