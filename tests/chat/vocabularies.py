"""Tiny tokenizers of both kinds, and chat templates in each style of tool call."""

import tokenizers
import transformers

from tests import tiny
from tinsmith.backends.common.tokenizer import load_tokenizer

_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{{ tool.function.parameters.properties "
    "| list }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }} "
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|picture|>' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>\nCALL\n</tool_call>{% endfor %}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant {{ '<think>\n' if ponder }}{% endif %}"
)
HERMES = _TEMPLATE.replace("CALL", "{{ call.function | tojson }}").replace(
    "ponder", "ponder or reasoning_effort"
)
XML = _TEMPLATE.replace("ponder", "ponder or enable_thinking is false").replace(
    "CALL",
    "<function={{ call.function.name }}>\n{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>",
)


def byte_level(template=HERMES):
    """Returns a byte-level tokenizer, whose end of turn is not the tiny model's EOS."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(
        ["<|turn|>", "<|over|>", "<|picture|>", "<tool_call>"], special_tokens=True
    )
    tokenizer.add_tokens(["</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def sentence_piece():
    """Returns a tokenizer in SentencePiece's style.

    It adds BOS and a space to a text, drops that space in decoding, and has a byte fallback.
    """
    pieces = [
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "a",
        "b",
        "é",
        "▁a",
        "▁b",
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    steps = tokenizers.decoders
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


def save_and_load(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return load_tokenizer(str(folder))
