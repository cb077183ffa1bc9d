"""Real models' chat templates from the installed `trl`, on a tokenizer with all their markers."""

import copy
import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from tinsmith.backends.common.tokenizer import HuggingFaceTokenizer
from tinsmith.core.protocols import Tokenizer

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ALL_SOURCES = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.jinja"))}
# The others are TRL's own variants, with marks for its masks.
SOURCES = {name: source for name, source in ALL_SOURCES.items() if "_training" not in name}

_SPECIAL = re.compile(
    r"""<[|\uff5c][^<>\s'{}.]+>|<\w+\|>|<(?:start|end)_of_\w+>"""
    r"|<image>|<sop>|\[gMASK\]|\[/?[A-Z_]{3,}\]"
)
_TAGS = ("think", "tool_call", "tool_response", "arg_key", "arg_value", "assistant")
_MARKUP = [f"<{slash}{tag}>" for tag in _TAGS for slash in ("", "/")]
_BOS_AND_EOS = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"),
    "gemma": ("<bos>", "<eos>"),
    "gptoss": ("<|startoftext|>", "<|return|>"),
    "tinyllama": ("<s>", "</s>"),
    "llama": ("<|begin_of_text|>", "<|eot_id|>"),
    "llava": ("<s>", "</s>"),
    "mistral": ("<s>", "</s>"),
    "": ("<|startoftext|>", "<|endoftext|>"),
}


@functools.cache
def tokenizer_of(name: str) -> Tokenizer:
    """Returns SmolLM2's tokenizer with this template, and with its family's BOS and EOS."""
    return _with_bos_and_eos(*bos_and_eos(name)).with_template(ALL_SOURCES[name])


def bos_and_eos(name: str) -> tuple[str, str]:
    return next(pair for family, pair in _BOS_AND_EOS.items() if family in name)


@functools.cache
def _with_bos_and_eos(bos: str, eos: str) -> Tokenizer:
    tokenizer = copy.copy(_with_all_markers())
    tokenizer._special_tokens_map = dict(tokenizer._special_tokens_map)
    tokenizer.bos_token = bos
    tokenizer.eos_token = eos
    return HuggingFaceTokenizer(tokenizer)


@functools.cache
def _with_all_markers() -> Any:
    """Returns one tokenizer for every family, since loading a hundred would take a minute."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    special = {marker for source in SOURCES.values() for marker in _SPECIAL.findall(source)}
    special.update(*_BOS_AND_EOS.values())
    special.add("<|constrain|>")  # gpt-oss writes it, and its template does not.
    # DeepSeek adds the markers of its roles as ordinary tokens.
    ordinary = {marker for marker in special if "\uff5c" in marker and "sentence" not in marker}
    tokenizer.add_tokens(sorted(special - ordinary), special_tokens=True)
    markers = [*sorted(ordinary), *_MARKUP]
    tokenizer.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers])
    return tokenizer
