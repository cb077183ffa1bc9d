"""Sets up a log that can be shared, since it has no key, password or path of this machine."""

import logging
import os
import re
import sys

from tinsmith.system.redaction import redact_text
from tinsmith.system.terminal import printable


class _RedactingFormatter(logging.Formatter):
    """Hides secrets, replaces known folders, and escapes control characters."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        # Tracebacks then give each file's path from the folder that it is imported from.
        source_root = os.path.abspath(f"{__file__}/../../..")
        self.replacements = {
            os.path.join(root, ""): ""
            for root in (*sys.path, source_root)
            if os.path.isabs(root) and root != os.sep
        }

    def format(self, record: logging.LogRecord) -> str:
        text = redact_text(super().format(record))
        for path in sorted(self.replacements, key=len, reverse=True):
            text = re.sub(rf"(?<![\w/]){re.escape(path)}", self.replacements[path], text)
        return printable(text)


class _CurrentStderr:
    """Writes to whatever `sys.stderr` is at that moment.

    A progress display replaces it, in order to keep lines clear of its bar.
    """

    def write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


_formatter = _RedactingFormatter()


def configure() -> None:
    """Sends the log to standard error, with Tinsmith's own lines from the level INFO up."""
    handler = logging.StreamHandler(_CurrentStderr())
    handler.setFormatter(_formatter)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tinsmith").setLevel(logging.INFO)


def hide_path(path: str, flag: str) -> None:
    """Makes the log show `<flag>` in place of the folder that the flag names."""
    _formatter.replacements[os.path.abspath(os.path.expanduser(path))] = f"<{flag}>"
