"""Tiny random models, a tokenizer for them, and data to feed them."""

import copy
import io

import numpy as np
import tokenizers
import torch
import transformers

from tinsmith.core.training import Datum

VOCABULARY = 300
CONTEXT = 512
EOS = 0

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_ROUTED = {
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
}
_SLIDING = {
    "head_dim": 16,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}
_LINEAR = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

FAST_FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    # Large enough for oneDNN.
    "llama-wide": (
        "llama",
        {"hidden_size": 256, "intermediate_size": 320},
    ),
    "llama3": ("llama", {"rope_parameters": _LLAMA_3_ROPE}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 6, **_EXPERTS}),
    "deepseek_v3": ("deepseek_v3", _EXPERTS | _LATENT | _ROUTED),
    "gemma3": ("gemma3_text", _SLIDING),
    "mistral": ("mistral", {"sliding_window": 7}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **_SLIDING}),
    "gpt2": ("gpt2", {}),
    "granite": ("granite", {"logits_scaling": 4.0}),
}
FALLBACK_FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _LINEAR),
    "gemma2": (
        "gemma2",
        {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **_SLIDING},
    ),
}
FAMILIES = FAST_FAMILIES | FALLBACK_FAMILIES
# Each with its language model.
GRID_FAMILIES = {
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_5": "qwen3_5",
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
        # the default gives nearly uniform attention, which would hide a wrong mask
        "initializer_range": 0.1,
        "bos_token_id": EOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(shape | settings | overrides))
    made = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager" if kind == "gemma2" else None
    )
    for name, parameter in made.named_parameters():
        if name.endswith("linear_attn.dt_bias"):
            # Near zero, the state is forgotten within a token, and the decay's gradient is little
            # more than rounding.
            torch.nn.init.normal_(parameter, mean=-4, std=0.1)
        elif name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
        elif name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=1)
    return made.eval()


def save_vision_model(folder):
    """A tiny SmolVLM with its processor.

    An image is cut into tiles of 32 pixels, and each takes 4 tokens.
    """
    text = model().config.to_dict() | {"vocab_size": VOCABULARY + 10, "tie_word_embeddings": False}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    words = tokenizer()
    words.add_special_tokens({"pad_token": "<|end|>"})
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes), words, image_seq_len=4
    )
    tower = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        pad_token_id=EOS,
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_grid_vision_model(family, folder, **overrides):
    """A tiny Qwen vision model, whose image token is the last. Returns its image processor."""
    text = model(GRID_FAMILIES[family], head_dim=16, **overrides).config.to_dict()
    del text["model_type"]
    text["rope_parameters"] |= {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    tower |= {"patch_size": 8, "window_size": 32, "deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=VOCABULARY - 1
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=8, min_pixels=256, max_pixels=2**14
    )
    processor.save_pretrained(folder)
    return processor


def picture(seed, size=(64, 32), kind="PNG"):
    import PIL.Image

    file = io.BytesIO()
    PIL.Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    ).save(file, kind)
    return file.getvalue()


def tokenizer():
    """Bytes, and a few merges: "..." is one token, and "</answer>" is several."""
    merges = [(".", "."), ("..", "."), ("<", "/"), ("a", "n"), ("e", "r")]
    pieces = [
        "<|end|>",
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        *(a + b for a, b in merges),
    ]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges)
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=template
    )


def tokens(rng, count):
    return rng.integers(1, VOCABULARY, count)


def forest(rng, count, longest=40):
    """Sequences that share prefixes in every way: branches, extensions, copies, prefixes of others,
    and nothing.
    """
    sequences = [tokens(rng, rng.integers(1, longest))]
    while len(sequences) < count:
        parent = sequences[rng.integers(len(sequences))]
        kept = rng.choice(
            [0, len(parent), rng.integers(len(parent) + 1), rng.integers(len(parent) + 1)]
        )
        added = rng.choice([0, rng.integers(1, longest), rng.integers(1, longest), 1])
        if kept + added:
            sequences.append(np.concatenate([parent[:kept], tokens(rng, added)])[:CONTEXT])
    return sequences


def supervised(rng, sequences):
    """Cross-entropy data with random targets, and weights of both signs that are zero in places."""
    data = []
    for sequence in sequences:
        weights = (rng.normal(size=len(sequence)) * (rng.random(len(sequence)) > 0.3)).astype(
            np.float32
        )
        data.append(
            Datum(sequence, {"target_tokens": tokens(rng, len(sequence)), "weights": weights})
        )
    return data
