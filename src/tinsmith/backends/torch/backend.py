"""The PyTorch `Backend`: trains its tenants on one device, and makes a pass smaller when it runs out of memory."""

from collections.abc import Generator, Mapping, Sequence

from torch import Tensor

from tinsmith.backends.room import run_within
from tinsmith.backends.torch.base_layers import TorchLayers
from tinsmith.backends.torch.device import is_out_of_memory, release_memory
from tinsmith.backends.torch.llama_layers import llama_layers
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.passes import Pass
from tinsmith.backends.torch.room import Room
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.tenants import Tenants
from tinsmith.core.anatomy import Anatomy
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, LossSpec, PassResult
from tinsmith.core.weights import BaseModelInfo, ModelSpec
from tinsmith.losses import resolve_loss
from tinsmith.planning.layout import Layout


class TorchBackend(Tenants):
    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        if settings.flex_attention and not model.is_packed:
            raise UserError(f"flex_attention cannot serve {model.info.name}, which keeps its own attention")
        if settings.flex_attention and model.device.type != "cuda":
            raise UserError("flex_attention needs a CUDA device, because it has no backward pass on a CPU")
        super().__init__(Room(model.device, model.activation_bytes))
        self._model = model
        self._settings = settings
        self._llama_layers = llama_layers(model)

    @property
    def info(self) -> BaseModelInfo:
        return self._model.info

    @property
    def anatomy(self) -> Anatomy:
        return self._model.anatomy

    @property
    def layers(self) -> TorchLayers:
        return TorchLayers(self._model)

    def image_tokens(self, image: bytes) -> Array:
        if self._model.vision is None:
            raise UserError(f"{self.info.name} takes no images, because {self._model.why_no_images}")
        return self._model.vision.tokens(image)

    def run_pass(
        self, model_id: str, data: Sequence[Datum], loss: LossSpec, *, backward: bool, pause: Pause | None = None
    ) -> Generator[None, None, PassResult]:
        tenant = self._tenants[model_id]
        attempt = Pass(self._model, tenant, resolve_loss(loss), self._settings, self._llama_layers, backward=backward)
        return (
            yield from run_within(self._room, self._settings, attempt, data, pause, is_out_of_memory, backward=backward)
        )

    def release_memory(self) -> None:
        release_memory()

    def _layout(self, spec: ModelSpec) -> Layout:
        return Layout(spec, self.anatomy)

    def _base(self) -> Mapping[str, Tensor]:
        return self._model.parameters.originals
