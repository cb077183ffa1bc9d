"""Merges a checkpoint into its base model, and saves the result as a Hugging Face model."""

import json
import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from tinsmith.backends.common.pretrained import published_quantization, weight_files
from tinsmith.backends.torch.exact_scoring import TensorLoaders, score
from tinsmith.backends.torch.loading import load_pretrained
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.lora.targets import expert_matrices, find_targets, linear_matrix
from tinsmith.backends.torch.meta_model import read_config
from tinsmith.backends.torch.model import language_modules
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec, canonical_name
from tinsmith.formats import model_files


class Merger:
    """Holds the whole base model in `dtype`, and reads a checkpoint into it a tensor at a time."""

    def __init__(self, base_model: str, dtype: str, *, rounded_to_nf4: bool = False) -> None:
        """With `rounded_to_nf4`, the base's weights have the values that 4-bit training saw."""
        self._name = canonical_name(base_model)
        self._dtype = dtype
        model = load_pretrained(self._name, getattr(torch, dtype), rounded_to_nf4=rounded_to_nf4)
        self._model: Any = model.requires_grad_(False).eval()
        self._modules, self._head = language_modules(self._model)
        # The squared L2 norms of what training changed, and of what rounding to `dtype` lost.
        self._squared_update = 0.0
        self._squared_rounding_error = 0.0
        self._is_untied = False

    def apply(self, spec: ModelSpec, tensors: TensorLoaders) -> None:
        """Merges a checkpoint. `tensors` has a loader for each tensor, and no value head.

        Raises `UserError` if the checkpoint does not fit the model, or gives a NaN or an infinity.
        """
        if spec.is_lora:
            self._merge_lora(spec.scale, tensors)
            return
        parameters = ParameterSwapper(self._modules).originals
        unmatched = parameters.keys() ^ tensors.keys()
        if unmatched:
            raise self._mismatch_error(f"only one of them has {min(unmatched)!r}")
        for name, parameter in parameters.items():
            self._write(name, parameter, torch.from_numpy(tensors[name]()))

    def score(self, tokens: Sequence[int], spec: ModelSpec, unmerged: TensorLoaders) -> Array:
        """Returns the tokens' log-probabilities under the weights so far, and any `unmerged`."""
        return score(self._model, tokens, spec, unmerged)

    @property
    def rounding_error(self) -> float:
        """The norm of what rounding to the dtype lost, as a share of the trained update's."""
        if not self._squared_update:
            return 0.0
        return math.sqrt(self._squared_rounding_error / self._squared_update)

    def save_weights(self, folder: Path) -> None:
        """Writes the weights and the config, but none of the tokenizer's files."""
        # Many models' own generation config fails the validation that saving does.
        self._model.generation_config = GenerationConfig()
        try:
            self._model.save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / "generation_config.json").unlink(missing_ok=True)
        for file in folder.glob("model*.safetensors"):
            shutil.copymode(folder / "config.json", file)  # safetensors ignores the umask.

    def save(self, folder: Path, config_folder: Path) -> None:
        """Writes the weights, with the base model's config and tokenizer from `config_folder`."""
        self.save_weights(folder)
        # What a quantised model does not load is its scales, or is of no use without them.
        if not published_quantization(read_config(self._name)):
            self._copy_unloaded_tensors(folder)
        model_files.copy_config_and_tokenizer(config_folder, folder)
        model_files.set_weights_format(folder, self._dtype, untied=self._is_untied)

    def _copy_unloaded_tensors(self, folder: Path) -> None:
        """Copies the base model's tensors that `transformers` does not load, such as MTP layers."""
        saved = _files_by_tensor(weight_files(str(folder)))
        original = _files_by_tensor(weight_files(self._name))
        # Either side alone may have the head: the base model may store a tied one, and merging may
        # have untied one.
        head_path = next(name for name, module in self._modules.items() if module is self._head)
        head_suffix = f"{head_path.rpartition('.')[2]}.weight"
        on_one_side = saved.keys() ^ original.keys()
        on_one_side = {name for name in on_one_side if not name.endswith(head_suffix)}
        unloaded = sorted(on_one_side - self._model.state_dict().keys())
        # If saving has renamed tensors, the names cannot tell which ones are missing.
        was_renamed = not on_one_side.isdisjoint(saved)
        if was_renamed or not unloaded:
            return
        tensors = {}
        for name in unloaded:
            with safe_open(original[name], "pt") as file:
                tensors[name] = file.get_tensor(name)
        _append_shard(folder, tensors)

    def _merge_lora(self, scale: float, tensors: TensorLoaders) -> None:
        targets = {target.name: target for target in find_targets(self._modules, self._head)}
        for name in sorted({name.rpartition(".lora_")[0] for name in tensors}):
            if name not in targets:
                raise self._mismatch_error(f"it has no layer {name!r}")
            if targets[name].stack:
                experts_name, _, projection = name.rpartition(".")
                weight = expert_matrices(self._modules[experts_name])[projection]
            else:
                if self._modules[name] is self._head:
                    self._untie_head()
                weight = linear_matrix(self._modules[name])
            a = torch.from_numpy(tensors[f"{name}.lora_A.weight"]())
            b = torch.from_numpy(tensors[f"{name}.lora_B.weight"]())
            self._write(name, weight, (b @ a).mul_(scale), add=True)

    def _untie_head(self) -> None:
        """Separates the head from the input embeddings, since an adapter changes only the head."""
        if self._head.weight is self._model.get_input_embeddings().weight:
            self._head.weight = nn.Parameter(self._head.weight.clone(), requires_grad=False)
            self._is_untied = True
        # The flag is cleared even where it had no effect, because another loader may honour it.
        for config in (self._model.config, self._model.config.get_text_config()):
            self._is_untied |= bool(getattr(config, "tie_word_embeddings", False))
            config.tie_word_embeddings = False

    def _write(self, name: str, weight: Tensor, value: Tensor, *, add: bool = False) -> None:
        """Sets `weight` to an fp32 `value`, or adds the value in fp32. It rounds only once."""
        if value.shape != weight.shape:
            raise self._mismatch_error(
                f"its {name!r} has shape {tuple(weight.shape)}, not {tuple(value.shape)}"
            )
        if add:
            value += weight
        if weight.dtype != value.dtype:
            self._squared_update += float((value - weight).square_().sum())
            self._squared_rounding_error += float((value - value.to(weight.dtype)).square_().sum())
        weight.copy_(value)
        if not weight.isfinite().all():
            raise UserError(f"{name!r} holds a NaN or an infinity in {self._dtype}")

    def _mismatch_error(self, reason: str) -> UserError:
        return UserError(f"the checkpoint was not made for {self._name}: {reason}")


def _files_by_tensor(files: Iterable[str]) -> dict[str, str]:
    """Maps the name of each tensor in these safetensors files to the path of its file."""
    paths: dict[str, str] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            paths |= dict.fromkeys(file.keys(), path)
    return paths


def _append_shard(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Adds a last file to a saved model's weights, renumbers the files and rewrites the index."""
    earlier = weight_files(str(folder))
    count = len(earlier) + 1
    shards = [
        folder / f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)
    ]
    for file, shard in zip(earlier, shards, strict=False):
        Path(file).rename(shard)
    try:
        save_file(tensors, shards[-1], {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(shards[0], shards[-1])
    weight_map = {
        name: Path(file).name for name, file in _files_by_tensor(map(str, shards)).items()
    }
    index = {
        "metadata": {"total_size": sum(shard.stat().st_size for shard in shards)},
        "weight_map": weight_map,
    }
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
