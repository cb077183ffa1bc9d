"""The JAX `Backend`, which trains any number of models through one `ModelRunner`."""

from collections.abc import Generator, Sequence

import numpy as np

from tinsmith.backends.common.host_memory import peak_host_memory
from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.common.train_state import TrainStates
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.model.decoder import EMBEDDING_NAME, LM_HEAD_NAME
from tinsmith.backends.jax.model.loading import WeightReader
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.jax.training.forward_backward import JaxForwardBackward
from tinsmith.backends.jax.training.memory import JaxMemoryBudget, run_within_budget
from tinsmith.backends.jax.training.train_state import JaxTrainState, peak_bytes
from tinsmith.core.errors import MemoryBudgetError, UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.formats.rounding import equal_up_to_rounding
from tinsmith.losses.registry import resolve_loss


class JaxBackend(TrainStates[JaxTrainState]):
    """Implements `Backend`. It plans on the host, and the runner holds and computes the tensors."""

    def __init__(self, runner: ModelRunner, settings: JaxSettings) -> None:
        self._memory = JaxMemoryBudget(runner)
        super().__init__(self._memory, "the server" if runner.static.mesh.size == 1 else "a device")
        self.info: BaseModelInfo = runner.info
        self.metadata: ModelMetadata = runner.metadata
        self.layers = _JaxBaseLayers(runner)
        self._runner = runner
        self._settings = settings

    def image_tokens(self, image: bytes) -> Array:
        raise UserError(f"{self.info.name} takes no images, because it is a text model")

    def remove(self, model_id: str) -> None:
        state = self._states.pop(model_id, None)
        if state:
            state.close()

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Runs a request, and yields between its micro-batches."""
        state = self._states[model_id]
        request = JaxForwardBackward(
            self._runner, self._settings, state, data, resolve_loss(loss), backward=backward
        )
        return (yield from run_within_budget(request, self._memory, self._settings, pause))

    def peak_memory(self) -> int | None:
        return peak_host_memory() if self._memory.on_cpu else None

    def release_memory(self) -> None:
        """Does nothing, because JAX has no call that shrinks its allocator's pool."""

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata)

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        return peak_bytes(self._runner, layout)

    def _reserved_bytes(self) -> int:
        # Each state knows its own size, which saves working out every tensor's sharding again.
        return sum(state.peak_bytes - state.allocated_bytes for state in self._states.values())

    def _check_admission(self, model_id: str, spec: ModelSpec) -> None:
        max_rank = self._settings.max_lora_rank
        if max_rank and spec.rank > max_rank:
            raise UserError(
                f"rank {spec.rank} is more than this server's max_lora_rank, which is {max_rank}"
            )
        self._layout(spec)  # a spec that is wrong is refused before any model is offloaded for it
        max_adapters = self._settings.max_lora_adapters
        other_states = [state for other_id, state in self._states.items() if other_id != model_id]
        num_adapters = sum(state.layout.spec.is_lora for state in other_states)
        if max_adapters and spec.is_lora and num_adapters >= max_adapters:
            raise MemoryBudgetError(
                f"the server holds its max_lora_adapters of {max_adapters}. "
                "Close clients that are done."
            )
        super()._check_admission(model_id, spec)

    def _add(self, model_id: str, layout: ParameterLayout, saved: ModelState | None) -> None:
        try:
            state = JaxTrainState(self._runner, layout, saved)
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryBudgetError(
                    "the server ran out of memory for the model. Close clients that are done."
                ) from None
            raise
        self.remove(model_id)
        self._states[model_id] = state


class _JaxBaseLayers:
    """Implements `BaseLayers` from the model's files, since only one thread may call the runner."""

    text_names = False

    def __init__(self, runner: ModelRunner) -> None:
        self.groups = {target.name: target.group for target in runner.metadata.targets}
        self._model_name = runner.info.name
        self._static = runner.static

    def head_matches(self, parameter: str, values: Array) -> bool:
        config = self._static.config
        if parameter != "weight" or values.shape != (config.vocab_size, config.hidden_size):
            return False
        tensor_name = EMBEDDING_NAME if config.tie_word_embeddings else LM_HEAD_NAME
        with translate_load_errors(self._model_name):
            reader = WeightReader(self._model_name, tie_word_embeddings=config.tie_word_embeddings)

            def read_rows(rows: slice) -> Array:
                stored = reader.read(tensor_name, values.shape, (rows, slice(None)))
                return stored.astype(np.float32)

            return equal_up_to_rounding(read_rows, self._static.dtype, values)
