"""The decoder in Flax NNX, for Llama, Qwen3 and DeepSeek-V3, with LoRA in every linear layer.

All the tokens of a batch lie on one flat axis, and tensors keep their Hugging Face names and
shapes.
"""
