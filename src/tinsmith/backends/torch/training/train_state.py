"""Train states in PyTorch, where each buffer is one flat fp32 tensor."""

import abc
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tinsmith.backends.common.train_state import BufferName, TrainState, TrainStates
from tinsmith.backends.torch.device import recycle, zeros_like
from tinsmith.backends.torch.lora.adapter_builder import split_flat
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.training import AdamParams, Array, OptimStepResult
from tinsmith.core.weights import ModelState
from tinsmith.formats.parameter_layout import ParameterLayout, bytes_in_training

_NORM_CHUNK_SIZE = 2**16


class TorchTrainState(TrainState[Tensor]):
    """A train state whose buffers are flat tensors in the order of `layout`.

    The optimizer's step is therefore one fused call, whatever the number of parameters.
    """

    def __init__(
        self,
        layout: ParameterLayout,
        device: torch.device,
        start: ModelState | Mapping[str, Tensor],
        all_reduce_sum: Callable[[float], float] | None = None,
    ) -> None:
        """`start` is a saved state, or else the base model's parameters for a new model.

        Where each rank has only a shard of the state, `all_reduce_sum` sums a number over them.
        """
        self._device = device
        self._all_reduce_sum = all_reduce_sum
        if isinstance(start, ModelState):
            flat_weights = layout.flatten(start.weights.tensors)
        else:
            flat_weights = layout.initial(lambda name: start[name].cpu().float().numpy())
        super().__init__(layout, torch.from_numpy(flat_weights).to(device))
        del flat_weights  # so that the host holds only one buffer at a time
        if isinstance(start, ModelState):
            self._restore_optimizer(start)

    @property
    def buffer_bytes(self) -> int:
        return self.weights.nbytes

    def add_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient if self._gradient is None else self._gradient.add_(gradient)

    def _upload(self, name: BufferName, arrays: Mapping[str, Array]) -> Tensor:
        return torch.from_numpy(self.layout.flatten(arrays)).to(self._device)

    def _download(self, buffer: Tensor, *, copy: bool) -> dict[str, Array]:
        return self.layout.arrays(buffer.to("cpu", copy=copy).numpy())

    def _zeros(self, name: BufferName) -> Tensor:
        return zeros_like(self.weights)

    def _free(self, buffer: Tensor) -> None:
        recycle(buffer)

    def _norm(self, gradient: Tensor) -> float:
        if self._all_reduce_sum is None:
            return _total_norm([gradient])
        # An entry that several ranks hold is counted only by the rank that owns it.
        owned_shards = [
            shard
            for name, shard in split_flat(self.layout, gradient).items()
            if self.layout.shards[name].owned
        ]
        return math.sqrt(self._all_reduce_sum(_total_norm(owned_shards) ** 2))

    def _adamw(self, gradient: Tensor, params: AdamParams, grad_scale: float) -> None:
        # This is allocated first, so that running out of memory cannot leave the gradient scaled.
        steps = torch.tensor(self._steps, dtype=torch.float32, device=gradient.device)
        if grad_scale != 1:
            gradient *= grad_scale
        exp_avg, exp_avg_sq = self._moments
        adamw(
            [self.weights],
            [gradient],
            [exp_avg],
            [exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[steps],
            fused=True,
            amsgrad=False,
            beta1=params.beta1,
            beta2=params.beta2,
            lr=params.learning_rate,
            weight_decay=params.weight_decay,
            eps=params.eps,
            maximize=False,
        )


def _total_norm(tensors: list[Tensor]) -> float:
    """Returns the L2 norm by chunks, because one fp32 sum over millions of squares loses digits."""
    chunks = [chunk for tensor in tensors for chunk in tensor.flatten().split(_NORM_CHUNK_SIZE)]
    return torch.nn.utils.get_total_norm(chunks).item()


class TorchTrainStates(TrainStates[TorchTrainState]):
    """The train states of one PyTorch process, which share a memory pool with the KV cache."""

    def __init__(
        self, memory: DeviceMemory, all_reduce_sum: Callable[[float], float] | None = None
    ) -> None:
        """`all_reduce_sum` is given on a rank of a worker group, as for `TorchTrainState`."""
        super().__init__(memory, "a worker" if all_reduce_sum else "the server")
        self._memory = memory
        self._all_reduce_sum = all_reduce_sum

    def remove(self, model_id: str) -> None:
        super().remove(model_id)
        self._update_reservation()

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        result = super().step(model_id, params)
        self._update_reservation()
        return result

    @abc.abstractmethod
    def _base_parameters(self) -> Mapping[str, Tensor]:
        """Returns this process's shards of the base model's parameters."""

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        return bytes_in_training(layout)

    def _add(self, model_id: str, layout: ParameterLayout, saved: ModelState | None) -> None:
        start = self._base_parameters() if saved is None else saved
        try:
            self._update_reservation(self._peak_bytes(layout))
            self._states[model_id] = TorchTrainState(
                layout, self._memory.pool.device, start, self._all_reduce_sum
            )
        finally:
            self._update_reservation()

    def _update_reservation(self, extra_bytes: int = 0) -> None:
        """Keeps the KV cache out of the memory that the states may still allocate."""
        self._memory.pool.claim(self, self._reserved_bytes() + extra_bytes)
        self._memory.pool.rebalance()
