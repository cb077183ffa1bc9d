"""Applies LoRA adapters and fully fine-tuned parameters to the one shared base model."""
