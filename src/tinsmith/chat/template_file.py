"""Reads a chat template that a user names, and refuses a broken one before any model loads."""

import re
from pathlib import Path

import jinja2

from tinsmith.core.errors import UserError


def read_template(file: Path, option: str) -> str:
    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
        standard = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", text)  # a tag that `transformers` adds
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(standard)
    except (OSError, UnicodeError) as error:
        raise UserError(f"{option} {file} cannot be read: {getattr(error, 'strerror', error)}") from error
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{option} {file}, line {error.lineno}: {error.message}") from error
    if not text.strip():
        raise UserError(f"{option} {file} is empty")
    return text
