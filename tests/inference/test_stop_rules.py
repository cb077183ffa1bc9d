import numpy as np
import pytest

from tests import tiny
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.inference.stop_rules import StopRule


@pytest.mark.parametrize(
    ("prompt", "text", "stop", "kept"),
    [
        ("Q", "wait... more", "..", "wait..."),
        ("Q", "4</answer> more", "</answer>", "4</answer>"),
        ("Q", "a long start, then 日本語 more", "本", "a long start, then 日本"),
        ("Qx", "y then xy more", "xy", "y then xy"),
        ("Q", "no stop here", "\n", None),
    ],
    ids=["inside a token", "across tokens", "across bytes", "not across the prompt", "absent"],
)
def test_a_stop_string_ends_the_sample_at_the_token_that_completes_it(
    model_folder, prompt, text, stop, kept
):
    encode = tiny.tokenizer().encode
    request = SampleRequest(np.array(encode(prompt)), SamplingParams(stop_strings=(stop,)))
    rule = StopRule(request, set(), load_tokenizer(str(model_folder)))
    tokens = encode(text)
    first = next(
        (tokens[:end] for end in range(1, len(tokens) + 1) if rule.ends(tokens[:end])), None
    )
    assert first == (kept and encode(kept))


def test_ids_that_the_tokenizer_lacks_add_no_text(model_folder):
    """The prompt ends in an image's patch, and the model's vocabulary is padded."""
    request = SampleRequest(np.array([2**62 + 5]), SamplingParams(stop_strings=("xy",)))
    rule = StopRule(request, set(), load_tokenizer(str(model_folder)))
    x, y = tiny.tokenizer().encode("xy")
    padding = [tiny.VOCABULARY - 1] * 20
    assert [rule.ends(tokens) for tokens in ([x], [x, *padding], [x, *padding, y])] == [
        False,
        False,
        True,
    ]


def test_stop_strings_need_a_tokenizer():
    with pytest.raises(UserError, match="no tokenizer"):
        StopRule(SampleRequest(np.array([1]), SamplingParams(stop_strings=("a",))), set(), None)


@pytest.mark.parametrize("stop_at_eos", [True, False])
def test_the_tokenizers_eos_stops_beside_the_configs(model_folder, stop_at_eos):
    request = SampleRequest(np.array([1]), SamplingParams(stop_at_eos=stop_at_eos))
    rule = StopRule(request, {7}, load_tokenizer(str(model_folder)))
    assert [rule.ends([token]) for token in (7, tiny.EOS, 8)] == [stop_at_eos, stop_at_eos, False]
