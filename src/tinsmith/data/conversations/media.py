"""Recognises images, audio and video in a data set, which the trainer cannot show to a model."""

import re
from collections.abc import Mapping
from typing import Any

TEXT_ONLY = "the trainer takes only text"

# Matches the name of a column, of a message's field, or of a content part's type.
MEDIA_NAME = re.compile(
    r"((input|decoded|question|prompt|query)_?)?(image|img|picture|photo|screenshot|audio|video)s?"
    r"(_?(url|uri|path|file|file_?name|bytes|data|base64|b64|list|\d+)s?)?"
    r"|pixel_values(_videos)?|input_features|multi_?modal_(data|inputs)"
)
MEDIA_FILE = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov|avi|webm|mkv)\Z", re.IGNORECASE
)
_CONTAINER_IMAGE = re.compile(r"[a-z][a-z0-9._/-]+(:\w[\w.-]*|@sha256:\w+)")
_DATA_URL = re.compile(r"data:(image|audio|video)/")


def holds_media(value: Any) -> bool:
    """Returns whether a value, or the first item of a list, is media.

    Media is a data URL, one of Pillow's images, or a file or audio clip as `datasets` stores one.
    """
    if isinstance(value, list | tuple):
        return bool(value) and holds_media(value[0])
    if isinstance(value, str):
        return bool(_DATA_URL.match(value))
    if isinstance(value, Mapping):
        is_file = value.keys() == {"bytes", "path"} and any(value.values())
        is_audio = {"array", "sampling_rate"} <= value.keys()
        return is_file or is_audio
    return type(value).__module__.startswith("PIL.")


def is_container_image(value: Any) -> bool:
    """Recognises a name such as `python:3.11`, which an agent's task may have as its `image`."""
    if not isinstance(value, str):
        return False
    return bool(_CONTAINER_IMAGE.fullmatch(value)) and not MEDIA_FILE.search(value)
