"""Opens a file as text, in Unicode or in the encoding that its source names."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from typing import IO

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CHUNK_BYTES = 2**16


def check_encoding(name: str) -> str:
    """Returns the name of a text encoding that Python knows, and raises `ValueError` for any other."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(
            f"{name!r:.80} is not an encoding. Give one such as windows-1252, gbk or shift-jis"
        ) from None
    return name


@contextlib.contextmanager
def open_text(content: IO[bytes], file: str, options: ReadOptions) -> Iterator[IO[str]]:
    """Gives the text with `\\n` for every kind of line end. A byte-order mark outranks the named encoding."""
    start = content.read(4)
    content.seek(0)
    named = None if start.startswith(_BYTE_ORDER_MARKS) else options.encoding
    encoding = named or json.detect_encoding(start)
    with io.TextIOWrapper(content, encoding) as text:
        try:
            yield text
        except UnicodeError as error:
            if not isinstance(error, UnicodeDecodeError):
                raise UserError(f"{file} is not {encoding.upper()}: {error}") from None
            line = _first_bad_line(content, encoding)
            shown = encoding.upper().removesuffix("-SIG")
            cause = f"the byte 0x{error.object[error.start]:02x} is not {shown}"
            remedy = 'Save the file as UTF-8 ("CSV UTF-8" in Excel)'
            examples = (
                " (Excel's plain CSV is windows-1252 in the West, "
                "and windows-1250 in Central Europe)"
            )
            remedy += options.offer(", or name its encoding with {}" + examples, "encoding", "NAME")
            raise UserError(f"{file}, line {line}: {cause}. {remedy}") from None


def _first_bad_line(content: IO[bytes], encoding: str) -> int:
    """Decodes the file again in chunks, and the chunk that fails byte by byte, to count the lines before the fault."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    size = _CHUNK_BYTES
    content.seek(0)
    while True:
        state = decoder.getstate()
        chunk = content.read(size)
        try:
            line += decoder.decode(chunk).count("\n")
        except UnicodeDecodeError:
            if size == 1:
                chunk = b""
            else:
                content.seek(-len(chunk), io.SEEK_CUR)
                decoder.setstate(state)
                size = 1
        if not chunk:
            _, flags = state
            return line + (flags & 1)  # the decoder holds back a last \r, in case a \n follows it
