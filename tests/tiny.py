"""Tiny random models, a tokenizer for them, and data to feed them."""

import numpy as np
import tokenizers
import torch
import transformers

from tinsmith.core.training import Datum

VOCABULARY = 300
CONTEXT = 512
EOS = 0

FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-wide": ("llama", {"hidden_size": 256, "intermediate_size": 320}),  # large enough for oneDNN
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "gpt2": ("gpt2", {}),
}


def model(family="llama", **overrides):
    kind, settings = FAMILIES.get(family, (family, {}))
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.1,  # the default gives nearly uniform attention, which would hide a wrong mask
        "bos_token_id": EOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **shape | settings | overrides)
    )
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return made.eval()


def tokenizer():
    """Bytes, and a few merges: "..." is one token, and "</answer>" is several."""
    merges = [(".", "."), ("..", "."), ("<", "/"), ("a", "n"), ("e", "r")]
    pieces = ["<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)


def tokens(rng, count):
    return rng.integers(1, VOCABULARY, count)


def forest(rng, count, longest=40):
    """Sequences that share prefixes in every way: branches, extensions, copies, prefixes of others, and nothing."""
    sequences = [tokens(rng, rng.integers(1, longest))]
    while len(sequences) < count:
        parent = sequences[rng.integers(len(sequences))]
        kept = rng.choice([0, len(parent), rng.integers(len(parent) + 1), rng.integers(len(parent) + 1)])
        added = rng.choice([0, rng.integers(1, longest), rng.integers(1, longest), 1])
        if kept + added:
            sequences.append(np.concatenate([parent[:kept], tokens(rng, added)])[:CONTEXT])
    return sequences


def supervised(rng, sequences):
    """Cross-entropy data with random targets, and weights of both signs that are zero in places."""
    data = []
    for sequence in sequences:
        weights = (rng.normal(size=len(sequence)) * (rng.random(len(sequence)) > 0.3)).astype(np.float32)
        data.append(Datum(sequence, {"target_tokens": tokens(rng, len(sequence)), "weights": weights}))
    return data
