"""The model under test: a real one, or random weights of a real shape for a machine that is
offline.
"""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_RANDOM_CONTEXT = 40960


def _shape(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
        "vocab_size"
    )
    return {"model_type": family, **dict(zip(names.split(), sizes, strict=True)), **others}


RANDOM_SHAPES = {
    "random-tiny": _shape("llama", 64, 128, 2, 4, 2, 512),
    "random-small": _shape("llama", 64, 128, 2, 4, 2, 32768),
    "random-135m": _shape("llama", 576, 1536, 30, 9, 3, 49152),
    "random-1b": _shape("llama", 2048, 8192, 16, 32, 8, 128256),
    "random-8b": _shape("llama", 4096, 14336, 32, 32, 8, 128256),
    "random-qwen3-4b": _shape(
        "qwen3", 2560, 9728, 36, 32, 8, 151936, head_dim=128, tie_word_embeddings=True
    ),
    "random-qwen3-8b": _shape("qwen3", 4096, 12288, 36, 32, 8, 151936, head_dim=128),
    "random-qwen3-32b": _shape("qwen3", 5120, 25600, 64, 64, 8, 151936, head_dim=128),
    "random-qwen3-30b-a3b": _shape(
        "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, moe_intermediate_size=768
    ),
    "random-gpt-oss-20b": _shape(
        "gpt_oss",
        2880,
        2880,
        24,
        64,
        8,
        201088,
        num_local_experts=32,
        max_position_embeddings=131072,
    ),
}


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    backend: str = "torch"
    backend_config: str = "{}"  # JSON
    skyrl: str | None = None  # a virtual environment that has it
    micro_batch: int | None = None  # a peer's, in sequences; None leaves it its usual one
    dtype: str = "auto"
    quantization: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.backend_config)

    def config(self, **changes: Any) -> Any:
        import transformers

        if self.model not in RANDOM_SHAPES:
            return transformers.AutoConfig.from_pretrained(self.model, **changes)
        shape = {"max_position_embeddings": _RANDOM_CONTEXT} | RANDOM_SHAPES[self.model] | changes
        return transformers.AutoConfig.for_model(**shape)

    def place(self) -> tuple[Any, Any]:
        """The device and the dtype.

        A GPU becomes the current one, which is the one that is waited for and measured.
        """
        import torch

        from tinsmith.backends.torch.device import choose_device, choose_dtype

        device = choose_device(self.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device, choose_dtype(self.dtype, device)

    def load(self, *, on_host: bool = False) -> Any:
        """`on_host` is for a copy that is only to be saved, and so must take none of a GPU's
        memory.
        """
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        device, dtype = self.place()
        device = torch.device("cpu") if on_host else device
        if self.model not in RANDOM_SHAPES:
            return transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype).to(
                device
            )
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForCausalLM.from_config(self.config(), dtype=dtype)


def available_model(device: str) -> str:
    """The default model, or random weights of a size that suits the device if that cannot be
    downloaded.
    """
    from transformers.utils import cached_file

    with contextlib.suppress(OSError):
        if cached_file(DEFAULT_MODEL, "model.safetensors"):
            return DEFAULT_MODEL
    return "random-8b" if Setup(DEFAULT_MODEL, device).place()[0].type == "cuda" else "random-135m"


def vocabulary_of(setup: Setup) -> int:
    if setup.model in RANDOM_SHAPES:  # with no slow import
        return RANDOM_SHAPES[setup.model]["vocab_size"]
    return setup.config().get_text_config().vocab_size
