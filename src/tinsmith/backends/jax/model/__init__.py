"""The decoder in Flax NNX, for Llama, Qwen3 and DeepSeek-V3, with LoRA in every linear layer.

All the tokens of a batch lie on one flat axis, and tensors keep their Hugging Face names and
shapes. `base_model.py` is the entry point, and `scope.py` explains how a module gets its weights.

`param[...]` is NNX's way to read the array in a parameter. In einsum formulas, `t` counts tokens,
`i` input features, `o` output features, `r` LoRA ranks and `e` experts.
"""
