"""Loads a model that has a real one's sizes, and no values, onto the simulated device."""

import json
import struct
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from tinsmith.backends.common.stored_tensors import StoredTensor
from tinsmith.backends.torch.loading import load_model, wrap_model
from tinsmith.backends.torch.model import TorchModel


def load_sizes(
    name: str, config: Any, dtype: torch.dtype, quantization: str | None = None
) -> TorchModel:
    """Returns the model. One that is quantised is read from files, so that loading is counted."""
    with torch.device("meta"):
        hf_model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if quantization is None:
        return wrap_model(hf_model.to("cuda"), name)
    with (
        tempfile.TemporaryDirectory(prefix=f"{name}-") as folder,
        mock.patch.object(StoredTensor, "read", _read_shape),
    ):
        config.save_pretrained(folder)
        _write_empty_weights(hf_model, Path(folder, "model.safetensors"))
        dtype_name = str(dtype).removeprefix("torch.")
        return load_model(folder, "cuda", dtype_name, quantization=quantization)


def _write_empty_weights(hf_model: Any, path: Path) -> None:
    """Writes the header of a file of bfloat16 tensors. The rest is a hole, which takes no disk."""
    header = {}
    start = 0
    for key, parameter in hf_model.named_parameters():
        stop = start + parameter.numel() * torch.bfloat16.itemsize
        header[key] = {"dtype": "BF16", "shape": parameter.shape, "data_offsets": [start, stop]}
        start = stop
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + start)


def _read_shape(stored: StoredTensor, _: str, index: Any = None) -> torch.Tensor:
    whole = torch.empty(stored.shape, dtype=torch.bfloat16, device="meta")
    return whole if index is None else whole[index]
