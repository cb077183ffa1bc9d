"""Tokens become whole characters as they arrive, up to a stop string or a stop token."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import tiny
from tests.chat.vocabularies import byte_level, save_and_load, sentence_piece
from tinsmith.chat.detokenize import IncrementalDetokenizer
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.inference.stop_rules import StopRule


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    return save_and_load(byte_level(), tmp_path_factory.mktemp("byte_tokenizer"))


@pytest.fixture(scope="module")
def piece_tokenizer(tmp_path_factory):
    return save_and_load(sentence_piece(), tmp_path_factory.mktemp("piece_tokenizer"))


def pieces(tokenizer, tokens, **params):
    """Returns the text output at each token, of a sample that the sampler's own rule ends."""
    params = SamplingParams(**params)
    rule = StopRule(SampleRequest(np.array([1]), params), {tiny.EOS}, tokenizer)
    stream = IncrementalDetokenizer(tokenizer, params)
    texts = []
    for end, token in enumerate(tokens, 1):
        reason = "stop" if rule.ends(tokens[:end]) else "length" if end == len(tokens) else None
        texts.append(stream.push(token, reason))
        if reason:
            break
    return texts


def test_a_character_waits_for_its_last_byte(byte_tokenizer, piece_tokenizer):
    assert pieces(byte_tokenizer, byte_tokenizer.encode("x日é")) == ["x", "", "", "日", "", "é"]
    assert pieces(piece_tokenizer, piece_tokenizer.encode("a日é")) == [" a", "", "", "日", "é"]


def test_the_first_token_keeps_its_space(piece_tokenizer):
    assert piece_tokenizer.decode(piece_tokenizer.encode("a b"), special=True) == "a b"
    assert pieces(piece_tokenizer, piece_tokenizer.encode("a b")) == [" a", " b"]


def test_any_tokens_read_as_the_tokenizer_decodes_them(byte_tokenizer):
    rng = np.random.default_rng(0)
    for _ in range(200):
        # These have broken characters, added tokens, and ids that the tokenizer lacks.
        tokens = tiny.tokens(rng, 20).tolist()
        assert "".join(pieces(byte_tokenizer, tokens)) == byte_tokenizer.decode(
            tokens, special=True
        )


def test_the_text_ends_before_the_first_stop_string(byte_tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text, *stops = (
            "".join(rng.choices("an.日", k=length)) for length in (12, 3, rng.randint(1, 4))
        )
        tokens = byte_tokenizer.encode(text)
        prefixes = (
            byte_tokenizer.decode(tokens[:end], special=True) for end in range(1, len(tokens) + 1)
        )
        seen = next((each for each in prefixes if any(stop in each for stop in stops)), text)
        expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
        assert "".join(pieces(byte_tokenizer, tokens, stop_strings=tuple(stops))) == expected


def test_only_what_may_be_a_stop_string_is_held_back(byte_tokenizer):
    assert pieces(byte_tokenizer, byte_tokenizer.encode("xSTxST"), stop_strings=("STOP",)) == [
        "x",
        "",
        "",
        "STx",
        "",
        "ST",
    ]


@pytest.mark.parametrize("stops", [(), ("end",), ("iX",)])
def test_the_token_that_ends_a_sample_is_not_text(byte_tokenizer, stops):
    assert (
        "".join(pieces(byte_tokenizer, byte_tokenizer.encode("hi<|end|>more"), stop_strings=stops))
        == "hi"
    )


def test_threads_can_share_a_tokenizer_that_was_saved_with_truncation(tmp_path):
    saved = byte_level()
    saved.backend_tokenizer.enable_truncation(8)
    tokenizer = save_and_load(saved, tmp_path)
    text = "word " * 500
    with ThreadPoolExecutor(4) as pool:
        assert set(
            pool.map(lambda _: tokenizer.decode(tokenizer.encode(text), special=True), range(40))
        ) == {text}
