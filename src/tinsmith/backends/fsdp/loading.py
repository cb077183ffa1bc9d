"""Builds the base model on the meta device, and fills a worker's shards of it from the files."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.fsdp.mesh import Mesh
from tinsmith.backends.fsdp.shards import Shards
from tinsmith.backends.ray.meta_model import empty_model
from tinsmith.backends.ray.shard_reader import ShardReader
from tinsmith.backends.torch.device import choose_dtype
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.lora.linear import LoRALinear
from tinsmith.backends.torch.lora.targets import find_targets, linear_matrix
from tinsmith.backends.torch.model import TorchModel, language_modules
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ShardedModel:
    """`base` sees only this worker's part of a split layer, and runs only inside `shards.gathering`."""

    base: TorchModel
    shards: Shards
    mesh: Mesh
    metadata: ModelMetadata  # of the whole model


class _Gathered(TorchModel):
    """A layer has its weights only while it runs, so each `LoRALinear` takes them up anew."""

    owns_weights = False

    def _wrap_linear(self, name: str) -> None:
        super()._wrap_linear(name)
        self.modules[name].register_forward_pre_hook(
            functools.partial(_take_up, self.linears[name])
        )


def _take_up(layer: LoRALinear, module: Any, _: object) -> None:
    layer.weight, layer.bias = (
        linear_matrix(module),
        None if module.bias is None else module.bias.data,
    )


def load_sharded(name: str, dtype: str, mesh: Mesh) -> ShardedModel:
    """Every worker must call it. `name` is a Hub name or an absolute folder."""
    precision = choose_dtype(dtype, mesh.device)
    logger.info(
        "Loading %s on %d workers in %s", name, mesh.workers, str(precision).removeprefix("torch.")
    )
    with translate_load_errors(name):
        model = empty_model(name, precision)
        files, buffers = ShardReader(name, model), _computed_buffers(model)
    try:
        targets = find_targets(*language_modules(model))
        shards = Shards(model, {target.name for target in targets}, mesh)
    except (UserError, ValueError) as error:
        raise UserError(
            f"base model {name!r} ({model.config.model_type}) cannot run under fsdp: {error}"
        ) from error
    with translate_load_errors(name):
        _fill(model, shards, files, buffers)
    with torch.no_grad(), shards.gathering() as gathered:
        base = gathered(lambda: wrap_model(model, name, model_class=_Gathered))
    shards.freeze()
    reached = {target.name for target in base.targets}
    metadata = dataclasses.replace(
        base.metadata,
        targets=[target for target in targets if target.name in reached],
        parameters={name: shards.boxes[name].full_shape for name in base.metadata.parameters},
    )
    return ShardedModel(base, shards, mesh, metadata)


def _computed_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    """The values that buffers start with. Some, such as the rotary frequencies, are in no file."""
    for name, buffer in list(model.named_buffers()):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.zeros_like(buffer, device="cpu"))
    for module in model.modules():
        module._is_hf_initialized = False  # type: ignore[assignment]
    model.initialize_weights()
    return dict(model.named_buffers())


@torch.no_grad()
def _fill(model: nn.Module, shards: Shards, files: ShardReader, buffers: dict[str, Tensor]) -> None:
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    files.fill(model.state_dict(keep_vars=True) | shards.held, shards.boxes)
