"""The log, which holds no key, password or path of this machine, so that it can be shared."""

import logging
import os
import re
import sys

from tinsmith.system.redaction import redact_text
from tinsmith.system.terminal import printable


class _Discreet(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        roots = [*sys.path, os.path.abspath(f"{__file__}/../../..")]
        self.labels = {
            os.path.join(root, ""): "" for root in roots if os.path.isabs(root) and root != os.sep
        }

    def format(self, record: logging.LogRecord) -> str:
        text = redact_text(super().format(record))
        for path in sorted(self.labels, key=len, reverse=True):
            text = re.sub(rf"(?<![\w/]){re.escape(path)}", self.labels[path], text)
        return printable(text)


class _Stderr:
    """Whatever that is now. A live display puts its own there, to keep lines clear of its bar."""

    def write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


_formatter = _Discreet()


def configure() -> None:
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(_formatter)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tinsmith").setLevel(logging.INFO)


def hide_path(path: str, flag: str) -> None:
    """The log then has the flag in the place of the folder that it names."""
    _formatter.labels[os.path.abspath(os.path.expanduser(path))] = f"<{flag}>"
