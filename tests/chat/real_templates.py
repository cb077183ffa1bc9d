"""Real models' chat templates from the installed `trl`, on a tokenizer with all their markers."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

from tests import needs
from tinsmith.backends.common.tokenizer import HuggingFaceTokenizer
from tinsmith.core.rows import Conversation
from tinsmith.trainer.data.loss_masks import tokenise

needs.modules("trl")

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# The others are TRL's own variants, with marks for its masks.
SOURCES = {
    path.stem: path.read_text()
    for path in sorted(_FOLDER.glob("*.jinja"))
    if "_training" not in path.stem
}

_SPECIAL = re.compile(
    r"""<[|\uff5c][^<>\s'{}.]+>|<\w+\|>|<(?:start|end)_of_\w+>"""
    r"|<image>|<sop>|\[gMASK\]|\[/?[A-Z_]{3,}\]"
)
_MARKUP = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
]
_BOS_AND_EOS = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"),
    "gemma": ("<bos>", "<eos>"),
    "gptoss": ("<|startoftext|>", "<|return|>"),
    "llama": ("<|begin_of_text|>", "<|eot_id|>"),
    "llava": ("<s>", "</s>"),
    "mistral": ("<s>", "</s>"),
    "": ("<|startoftext|>", "<|endoftext|>"),
}


@functools.cache
def _with_all_markers():
    """Returns one tokenizer for every family, since loading a hundred would take a minute."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    special = {marker for source in SOURCES.values() for marker in _SPECIAL.findall(source)}
    special.update(*_BOS_AND_EOS.values())
    # DeepSeek adds the markers of its roles as ordinary tokens.
    ordinary = {marker for marker in special if "\uff5c" in marker and "sentence" not in marker}
    tokenizer.add_tokens(sorted(special - ordinary), special_tokens=True)
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(marker, normalized=False)
            for marker in [*sorted(ordinary), *_MARKUP]
        ]
    )
    return tokenizer


@functools.cache
def tokenizer_of(name):
    """Returns SmolLM2's tokenizer with this template, and with its family's BOS and EOS."""
    tokenizer = copy.copy(_with_all_markers())
    tokenizer._special_tokens_map = dict(tokenizer._special_tokens_map)
    tokenizer.bos_token, tokenizer.eos_token = next(
        pair for family, pair in _BOS_AND_EOS.items() if family in name
    )
    tokenizer.chat_template = SOURCES[name]
    return HuggingFaceTokenizer(tokenizer)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


def call(number, argument):
    return {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "f", "arguments": {"x": argument}},
    }


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "f", "content": text}


def tool(description):
    schema = {
        "type": "object",
        "properties": {"x": {"type": "string", "description": description}},
        "required": ["x"],
    }
    return {
        "type": "function",
        "function": {"name": "f", "description": description, "parameters": schema},
    }


def segments_of(tokenizer, messages, tools=(), **variables):
    return tokenise(
        Conversation(messages, tools, "a.jsonl, line 2"),
        tokenizer,
        train_on="all",
        variables=variables,
    )
