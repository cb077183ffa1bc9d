"""Turns a tiny model's files into those of a quantised one. It needs no bitsandbytes."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from tests import reference, tiny


def edit_config(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))


def rewrite(folder, change):
    """Replaces each tensor of a saved model by those that `change(name, tensor)` returns."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def is_projection(name):
    return name.endswith("_proj.weight")


def publish_in_fp8(folder, family, block_shape, scale_suffix, settings):
    """Saves a tiny model in FP8 in `folder`, and its dequantised values in `folder / "plain"`."""
    dequantized = {}

    def quantize(name, tensor):
        if not is_projection(name):
            return {name: tensor}
        height, width = (
            block or size for block, size in zip(block_shape, tensor.shape, strict=True)
        )
        scales = torch.empty(math.ceil(len(tensor) / height), math.ceil(tensor.shape[1] / width))
        codes = torch.empty(tensor.shape, dtype=torch.float8_e4m3fn)
        dequantized[name] = torch.empty_like(tensor)
        for row, column in torch.ones_like(scales).nonzero().tolist():
            block = (
                slice(row * height, (row + 1) * height),
                slice(column * width, (column + 1) * width),
            )
            scales[row, column] = tensor[block].abs().max() / 448
            codes[block] = (tensor[block] / scales[row, column]).to(codes.dtype)
            dequantized[name][block] = codes[block].float() * scales[row, column]
        is_scalar = block_shape == (None, None)
        return {name: codes, name + scale_suffix: scales.squeeze() if is_scalar else scales}

    for each in (folder, folder / "plain"):
        tiny.model(family).save_pretrained(each)
    rewrite(folder, quantize)
    edit_config(folder, quantization_config=settings)
    rewrite(folder / "plain", lambda name, tensor: {name: dequantized.get(name, tensor)})
    return reference.pretrained(folder / "plain")
