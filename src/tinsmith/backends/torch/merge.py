"""Folds a checkpoint into its base model, and saves the result as a plain Hugging Face model."""

import json
import logging
import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from tinsmith.backends.common.pretrained import weight_files
from tinsmith.backends.torch.loading import load_pretrained
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.lora.targets import expert_matrices, find_targets, linear_matrix
from tinsmith.backends.torch.model import language_modules
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import LORA_ALPHA, ModelSpec, canonical_name
from tinsmith.formats import model_files

logger = logging.getLogger(__name__)


class Merger:
    """Holds the whole base model in `dtype`, and one of the checkpoint's tensors at a time."""

    def __init__(self, base_model: str, dtype: str) -> None:
        self._name, self._dtype = canonical_name(base_model), dtype
        self._model: Any = load_pretrained(self._name, getattr(torch, dtype)).requires_grad_(False)
        self._source = model_files.find_model(self._name)
        self._modules, self._head = language_modules(self._model)
        self._update = self._rounding = 0.0  # squared norms
        self._untied = False

    def apply(self, spec: ModelSpec, tensors: Mapping[str, Callable[[], Array]]) -> None:
        """`tensors` loads what `Weights` would hold, less a value head."""
        if spec.is_lora:
            self._add_adapter(LORA_ALPHA / spec.rank, tensors)
        else:
            parameters = ParameterSwapper(self._modules).originals
            for name in sorted(parameters.keys() ^ tensors.keys()):
                raise self._misfit(f"only one of them has {name!r}")
            for name, parameter in parameters.items():
                self._set(name, parameter, torch.from_numpy(tensors[name]()))

    def warn_of_rounding(self) -> None:
        if self._rounding and self._update:
            share = 100 * math.sqrt(self._rounding / self._update)
            logger.warning(
                "Rounding to %s leaves an error of %.2g%% of what training changed.",
                self._dtype,
                share,
            )

    def save_weights(self, folder: Path) -> None:
        """With the config, but none of the tokenizer's files."""
        self._model.generation_config = (
            GenerationConfig()
        )  # many a model's own fails the check made on saving
        try:
            self._model.save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / "generation_config.json").unlink(missing_ok=True)
        for file in folder.glob("model*.safetensors"):
            shutil.copymode(folder / "config.json", file)  # safetensors ignores the umask

    def save(self, folder: Path) -> None:
        """Writes the weights, with the base model's own config and tokenizer files."""
        self.save_weights(folder)
        self._add_unused_tensors(folder)
        model_files.copy_config_and_tokenizer(self._source, folder)
        model_files.describe_weights(folder, self._dtype, untied=self._untied)
        if not model_files.has_tokenizer(folder):
            logger.warning("%s has no tokenizer, so the exported model has none.", self._name)

    def _add_unused_tensors(self, folder: Path) -> None:
        """Copies the tensors that `transformers` does not load but the config declares, such as an MTP layer's."""
        saved = _files_by_tensor(weight_files(str(folder)))
        stored = _files_by_tensor(weight_files(self._name))
        # The head may be in either alone: a tied one that the base stores twice, or one that has been untied.
        head = next(
            name.rpartition(".")[2]
            for name, module in self._modules.items()
            if module is self._head
        )
        differing = {
            name for name in saved.keys() ^ stored.keys() if not name.endswith(f"{head}.weight")
        }
        unused = sorted(differing - self._model.state_dict().keys())
        if not unused or not differing.isdisjoint(
            saved
        ):  # names tell nothing if saving has changed them
            return
        tensors = {}
        for name in unused:
            with safe_open(stored[name], "pt") as file:
                tensors[name] = file.get_tensor(name)
        _add_shard(folder, tensors)

    def _add_adapter(self, scale: float, tensors: Mapping[str, Callable[[], Array]]) -> None:
        targets = {target.name: target for target in find_targets(self._modules, self._head)}
        for name in sorted({name.rpartition(".lora_")[0] for name in tensors}):
            if name not in targets:
                raise self._misfit(f"it has no layer {name!r}")
            if targets[name].stack:
                owner, _, part = name.rpartition(".")
                weight = expert_matrices(self._modules[owner])[part]
            else:
                if self._modules[name] is self._head:
                    self._untie()
                weight = linear_matrix(self._modules[name])
            a, b = (torch.from_numpy(tensors[f"{name}.lora_{side}.weight"]()) for side in "AB")
            self._set(name, weight, (b @ a).mul_(scale), add=True)

    def _untie(self) -> None:
        """The adapter changes the head alone, so the head can no longer be the input embeddings."""
        if self._head.weight is self._model.get_input_embeddings().weight:
            self._head.weight = nn.Parameter(self._head.weight.clone(), requires_grad=False)
            self._untied = True
        # Also where the flag had no effect, lest another loader honour it.
        for config in (self._model.config, self._model.config.get_text_config()):
            self._untied |= bool(getattr(config, "tie_word_embeddings", False))
            config.tie_word_embeddings = False

    def _set(self, name: str, weight: Tensor, exact: Tensor, *, add: bool = False) -> None:
        """The sum is made in fp32, and rounded once."""
        if exact.shape != weight.shape:
            raise self._misfit(
                f"its {name!r} has shape {tuple(weight.shape)}, not {tuple(exact.shape)}"
            )
        if add:
            exact += weight
        if weight.dtype != exact.dtype:
            self._update += float((exact - weight).square_().sum())
            self._rounding += float((exact - exact.to(weight.dtype)).square_().sum())
        if not weight.copy_(exact).isfinite().all():
            raise UserError(f"{name!r} holds a NaN or an infinity in {self._dtype}")

    def _misfit(self, reason: str) -> UserError:
        return UserError(f"the checkpoint was not made for {self._name}: {reason}")


def _files_by_tensor(files: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            found |= dict.fromkeys(file.keys(), path)
    return found


def _add_shard(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Adds a last file to a saved model's weights, and numbers and indexes them all anew."""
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
