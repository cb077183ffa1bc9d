"""Opens a file as text, in Unicode or in the encoding that its source names."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from typing import IO

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions

# `json.detect_encoding` returns one of these exactly when the file has a byte-order mark.
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_CHUNK_BYTES = 2**16


def check_encoding(name: str) -> str:
    """Returns the name if Python knows it as a text encoding, and otherwise raises `ValueError`."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(
            f"{name!r:.80} is not an encoding. Give one such as windows-1252, gbk or shift-jis"
        ) from None
    return name


@contextlib.contextmanager
def open_text(content: IO[bytes], file: str, options: ReadOptions) -> Iterator[IO[str]]:
    """Opens bytes as text with universal newlines. A byte-order mark outranks a named encoding.

    A decoding error in the block becomes a `UserError` that names the line.
    """
    encoding: str = json.detect_encoding(content.read(4))
    content.seek(0)
    if options.encoding and encoding not in _ENCODINGS_WITH_BOM:
        encoding = options.encoding
    with io.TextIOWrapper(content, encoding) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            line = _first_undecodable_line(content, encoding)
            raise UserError(f"{file}, line {line}: {_explain(error, encoding, options)}") from None
        except UnicodeError as error:
            raise UserError(f"{file} is not {encoding.upper()}: {error}") from None


def _explain(error: UnicodeDecodeError, encoding: str, options: ReadOptions) -> str:
    byte = error.object[error.start]
    encoding_name = encoding.upper().removesuffix("-SIG")
    name_encoding = options.suggest_setting(
        ", or name its encoding with {} (Excel's plain CSV is windows-1252 in the West, and "
        "windows-1250 in Central Europe)",
        "encoding",
        "NAME",
    )
    return (
        f"the byte 0x{byte:02x} is not {encoding_name}. "
        f'Save the file as UTF-8 ("CSV UTF-8" in Excel){name_encoding}'
    )


def _first_undecodable_line(content: IO[bytes], encoding: str) -> int:
    """Returns the number of the first line that cannot be decoded.

    `TextIOWrapper` decodes ahead of its reader, so its error does not say. The file is decoded
    again in chunks, and the chunk that fails is then decoded a byte at a time.
    """
    byte_decoder = codecs.getincrementaldecoder(encoding)()
    decoder = io.IncrementalNewlineDecoder(byte_decoder, translate=True)
    line = 1
    content.seek(0)
    for chunk_bytes in (_CHUNK_BYTES, 1):
        while chunk := content.read(chunk_bytes):
            state = decoder.getstate()
            try:
                line += decoder.decode(chunk).count("\n")
            except UnicodeDecodeError:
                content.seek(-len(chunk), io.SEEK_CUR)
                decoder.setstate(state)
                break
    # The decoder holds back a final \r in case a \n follows it, and notes that in its lowest flag.
    _, flags = decoder.getstate()
    return line + (flags & 1)
