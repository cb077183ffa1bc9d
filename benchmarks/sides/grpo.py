"""What the two trainers share, so that they do the same work: the model's folder, the prompts and
the reward.
"""

import sys
import tempfile
import zlib
from collections.abc import Mapping

import tokenizers
import transformers

from benchmarks.measure.memory import own_peak
from benchmarks.models import Setup
from benchmarks.workloads import Rollout

_FIRST_LETTER = 0x20000  # from here on there are more code points than any vocabulary has tokens
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class GrpoSide:
    """Each step is a new run, on a copy of the model with another tokenizer.

    That has one letter for each token, so a prompt's text gives just its ids. Its end token is
    outside the vocabulary, so every sample runs to the full length.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._folder = tempfile.TemporaryDirectory()
        self.model = self._folder.name
        model = setup.load(on_host=True)
        model.config.eos_token_id = model.generation_config.eos_token_id = None
        model.save_pretrained(self.model)
        letters = {spell([token]): token for token in range(model.config.vocab_size)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
        core.decoder = tokenizers.decoders.Fuse()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            eos_token="<|end|>",
            pad_token=spell([0]),
            chat_template=_TEMPLATE,
        ).save_pretrained(self.model)

    def close(self) -> int:
        self._folder.cleanup()
        return own_peak()


def spell(tokens: list[int]) -> str:
    return "".join(chr(_FIRST_LETTER + token) for token in tokens)


def rows(work: Rollout) -> list[dict[str, object]]:
    return [{"prompt": [{"role": "user", "content": spell(prompt)}]} for prompt in work.prompts]


def reward(reply: str) -> float:
    """An arbitrary reward that is hardly ever tied, so that every sample has an advantage."""
    return zlib.crc32(reply.encode()) / 2**32


def check_step(work: Rollout, tokens: int, metrics: Mapping[str, float]) -> None:
    """`tokens` counts the prompt and the reply of every sample."""
    print(
        f"  entropy {metrics['entropy']:.2f}, gradient norm {metrics['grad_norm']:.3g}",
        file=sys.stderr,
    )
    expected = work.samples * sum(len(prompt) + work.max_tokens for prompt in work.prompts)
    if tokens != expected or not metrics["grad_norm"] > 0:
        raise RuntimeError(
            f"the step should have had a gradient and {expected} tokens, but had {tokens}: "
            f"{metrics}"
        )
