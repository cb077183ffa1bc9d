"""The files that other programs read too: safetensors, and PEFT's adapters."""
