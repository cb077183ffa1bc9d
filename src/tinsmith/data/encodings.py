"""Decodes a text file: Unicode, or Windows-1252 where the result reads as Western text."""

import io
import json
import logging
import re

from tinsmith.core.errors import UserError

_log = logging.getLogger(__name__)

_REMEDY = 'Save it as UTF-8 ("CSV UTF-8" in Excel), or convert it with `iconv -f ITS_ENCODING -t utf-8`'
# What other encodings give when they are read as Windows-1252.
_GARBLED = re.compile(
    r"[^\0-\xffŒœ€™•…„“”\u2013\u2014\u2018\u2019]"  # a character that Western text hardly has
    r"|[^\0-\x7f]{4}"
    r"|(?<![^\0-@\[-`{-\x7f])(?=[^\0-\x7f]*[À-ÿ])[^\0-\x7f]{2,}+(?![A-Za-z])"  # a word with no ASCII letter
    r"|[A-Za-z][¡-¬¯-³¶-¿][a-z]"  # a symbol inside a word
)


def decode(content: bytes, file: str) -> str:
    encoding = json.detect_encoding(content)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()  # every kind of line end becomes \n
    except UnicodeDecodeError as error:
        line = 1 + len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(error.encoding, "replace")))
        cause = f"{file}, line {line}: the byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}"
    text = io.TextIOWrapper(io.BytesIO(content), "windows-1252", "replace").read()
    # Chance makes a few characters of UTF-8, as of "ß“". A damaged UTF-8 file has those that start with these bytes.
    partly_utf8 = re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x9f][\x80-\xbf]", content)
    if encoding != "utf-8" or partly_utf8 or _GARBLED.search(text):
        raise UserError(f"{cause}. {_REMEDY}")
    word = next(word for word in re.split(r"[ \t\n,;]", text) if not word.isascii())
    _log.warning("%s, so the file is read as Windows-1252, which gives %.40r. Is that wrong? %s", cause, word, _REMEDY)
    return text
