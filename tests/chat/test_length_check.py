"""A text that is far too long is refused before it is tokenized, and one that fits never is."""

import random
import tracemalloc

import pytest
import tokenizers

from tests.chat.vocabularies import HERMES, byte_level, save_and_load
from tests.rollout.scripted import CHATML, NEVER_SHOWS_THINKING, TRIMS, tokenizer_with, user
from tinsmith.chat.length_check import TooLongError, overflowing_prefix_length
from tinsmith.core.rows import Conversation
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.trainer.data.loss_masks import tokenise

MB = 2**20
LIMIT = 512


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("word", ["word ", "日本語", " ", "<|over|>", "a</think>"])
@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_a_huge_text_is_neither_tokenized_nor_copied(encoded, word, role):
    prompt_builder = PromptBuilder(tokenizer_with(HERMES), {})
    messages = [user("hi"), {"role": role, "content": word * (20 * MB // len(word))}, user("hi")]
    tracemalloc.start()
    with pytest.raises(TooLongError):
        prompt_builder.prompt(messages, max_tokens=LIMIT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(encoded) < MB / 4
    assert peak < 4 * MB


@pytest.mark.parametrize(
    "conversation",
    [
        Conversation([user("word " * 1000), assistant("<|over|>" * 1000)] * 200),
        Conversation([user("a"), assistant("b")] * 10_000),
        Conversation(
            [user("a"), assistant("b")], [{"function": {"name": "f", "description": "word " * MB}}]
        ),
        Conversation([user("word " * MB) | {"templated": True}, assistant("b")]),
    ],
    ids=["many texts", "many turns", "a schema", "templated"],
)
def test_a_huge_example_is_refused_from_its_beginning(encoded, conversation):
    with pytest.raises(TooLongError):
        tokenise(
            conversation, tokenizer_with(CHATML), train_on="all", variables={}, max_tokens=LIMIT
        )
    assert sum(encoded) < MB / 4


@pytest.mark.parametrize(
    ("template", "text"),
    [(TRIMS, " " * MB + "a"), (NEVER_SHOWS_THINKING, "hm " * MB + "</think>a")],
    ids=["white space", "reasoning"],
)
def test_what_the_template_leaves_out_does_not_count(template, text):
    prompt_builder = PromptBuilder(tokenizer_with(template), {})
    prompt = prompt_builder.prompt([user("hi"), assistant(text), user("hi")], max_tokens=LIMIT)
    assert prompt.text == prompt_builder.prompt([user("hi"), assistant("a"), user("hi")]).text


def test_no_text_that_fits_is_taken_for_too_long(tmp_path):
    hf_tokenizer = byte_level()
    hf_tokenizer.add_tokens(["=" * 100, tokenizers.AddedToken("<|greedy|>", rstrip=True)])
    tokenizer = save_and_load(hf_tokenizer, tmp_path)
    choices = random.Random(0).choices
    for _ in range(5):
        text = "".join(
            choices(["=" * 100, "<|greedy|>" + " " * 5000, "é", "a b"], [1000, 1, 10, 10], k=3000)
        )
        count = len(tokenizer.encode(text))
        assert overflowing_prefix_length(tokenizer, text, count) is None
        assert overflowing_prefix_length(tokenizer, text, count // 4) is not None
