"""The PyTorch `Backend`, which trains any number of models on one device."""

from collections.abc import Generator, Mapping, Sequence

from torch import Tensor

from tinsmith.backends.torch.base_layers import TorchLayers
from tinsmith.backends.torch.device import peak_memory, release_memory
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.training.forward_backward import ForwardBackward
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.backends.torch.training.micro_batches import MicroBatchRunner
from tinsmith.backends.torch.training.train_state import TorchTrainStates
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import BaseModelInfo, ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.losses.registry import resolve_loss


class TorchBackend(TorchTrainStates):
    """Trains any number of models on one base model, in this process."""

    def __init__(self, model: TorchModel, settings: TorchSettings) -> None:
        super().__init__(DeviceMemory(model.memory_pool, model.activation_sizes))
        self._model = model
        self._settings = settings
        self._attention_kernel = settings.uses_attention_kernel(model.info.name, model.kernels)

    @property
    def info(self) -> BaseModelInfo:
        return self._model.info

    @property
    def metadata(self) -> ModelMetadata:
        return self._model.metadata

    @property
    def layers(self) -> TorchLayers:
        return TorchLayers(self._model)

    def image_tokens(self, image: bytes) -> Array:
        if self._model.vision is None:
            raise UserError(
                f"{self.info.name} takes no images, because {self._model.why_no_images}"
            )
        return self._model.vision.tokens(image)

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Runs a request, yielding between micro-batches. `pause` is called between layers."""
        request = ForwardBackward(
            self._model,
            self._states[model_id],
            data,
            resolve_loss(loss),
            backward=backward,
            attention_kernel=self._attention_kernel,
            run_ahead=self._settings.runs_ahead_on(self._model.device),
        )
        try:
            runner = MicroBatchRunner(request, self._memory, self._settings, self._reserved_bytes())
            return (yield from runner.run(pause))
        finally:
            self._update_reservation()

    def peak_memory(self) -> int | None:
        return peak_memory(self._model.device)

    def release_memory(self) -> None:
        release_memory()

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata)

    def _base_parameters(self) -> Mapping[str, Tensor]:
        return self._model.parameters.originals
