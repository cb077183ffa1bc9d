"""Builds the base model on the meta device, and reads one worker's shards of it from the files."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.fsdp.mesh import FsdpMesh
from tinsmith.backends.fsdp.shards import ShardedParameters
from tinsmith.backends.torch.device import choose_dtype
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.lora.linear import LoRALinear
from tinsmith.backends.torch.lora.targets import find_targets, linear_matrix
from tinsmith.backends.torch.meta_model import build_meta_model, initialize_buffers
from tinsmith.backends.torch.model import TorchModel, language_modules
from tinsmith.backends.torch.shard_reader import ShardReader
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ShardedModel:
    """One worker's view of the base model."""

    # `base` runs only inside `sharded.unsharding`, and has only this worker's part of a layer that
    # tensor parallelism splits.
    base: TorchModel
    sharded: ShardedParameters
    mesh: FsdpMesh
    metadata: ModelMetadata  # of the whole model


class _FsdpBaseModel(TorchModel):
    """A `TorchModel` whose layers have their weights only while FSDP has them all-gathered."""

    owns_weights = False

    def _wrap_linear(self, name: str) -> None:
        super()._wrap_linear(name)
        hook = functools.partial(_rebind_weights, self.linears[name])
        self.modules[name].register_forward_pre_hook(hook)


def _rebind_weights(layer: LoRALinear, module: Any, _inputs: object) -> None:
    """Points the LoRA wrapper at the module's weights, which each all-gather makes anew."""
    layer.weight = linear_matrix(module)
    layer.bias = None if module.bias is None else module.bias.data


def load_sharded(name: str, dtype: str, mesh: FsdpMesh) -> ShardedModel:
    """Loads the model with this Hub name or absolute folder. Every worker must call this."""
    torch_dtype = choose_dtype(dtype, mesh.device)
    dtype_name = str(torch_dtype).removeprefix("torch.")
    logger.info("Loading %s on %d workers in %s", name, mesh.world_size, dtype_name)
    with translate_load_errors(name):
        model = build_meta_model(name, torch_dtype)
        reader = ShardReader(name, model)
        buffers = initialize_buffers(model)
    try:
        full_targets = find_targets(*language_modules(model))  # before any layer is split
        sharded = ShardedParameters(model, {target.name for target in full_targets}, mesh)
    except (UserError, ValueError) as error:
        raise UserError(
            f"base model {name!r} ({model.config.model_type}) cannot run under fsdp: {error}"
        ) from error
    with translate_load_errors(name):
        _read_weights(model, sharded, reader, buffers)
    with torch.no_grad(), sharded.unsharding() as run_as_forward:
        base = run_as_forward(lambda: wrap_model(model, name, model_class=_FsdpBaseModel))
    sharded.freeze()

    # `base` has the shapes of this worker's tensor-parallel parts, but the driver needs the whole.
    target_names = {target.name for target in base.targets}
    metadata = dataclasses.replace(
        base.metadata,
        targets=[target for target in full_targets if target.name in target_names],
        parameters={key: sharded.local_slices[key].full_shape for key in base.metadata.parameters},
    )
    return ShardedModel(base, sharded, mesh, metadata)


@torch.no_grad()
def _read_weights(
    model: nn.Module, sharded: ShardedParameters, reader: ShardReader, buffers: dict[str, Tensor]
) -> None:
    """Fills the empty model: first with the computed `buffers`, then with what the files have."""
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    reader.fill(model.state_dict(keep_vars=True) | sharded.local_shards, sharded.local_slices)
