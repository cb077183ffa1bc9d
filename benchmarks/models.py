"""The model under test: a real one, or random weights of a real shape for a machine that is offline."""

from dataclasses import dataclass
from typing import Any

# hidden, MLP, layers, heads, key heads, vocabulary
RANDOM_SHAPES = {
    "random-tiny": (64, 128, 2, 4, 2, 512),
    "random-135m": (576, 1536, 30, 9, 3, 49152),
    "random-1b": (2048, 8192, 16, 32, 8, 128256),
    "random-8b": (4096, 14336, 32, 32, 8, 128256),
}


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    backend: str = "torch"
    skyrl: str | None = None  # a virtual environment that has it

    def load(self) -> Any:
        import torch
        import transformers

        from tinsmith.backends.torch.device import choose_device, choose_dtype

        transformers.logging.disable_progress_bar()
        device = choose_device(self.device)
        dtype = choose_dtype("auto", device)
        if self.model not in RANDOM_SHAPES:
            return transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype).to(device)
        names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
        config = transformers.LlamaConfig(**dict(zip(names.split(), RANDOM_SHAPES[self.model], strict=True)))
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
