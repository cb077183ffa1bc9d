"""The position ids of a sampling step's tokens, which images can make differ from their indices."""

import weakref

from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array
from tinsmith.inference.request import RequestState
from tinsmith.inference.sampler import Chunks


class PositionIds:
    """Computes a request's position ids once, because images make that slow."""

    def __init__(self, model: TorchModel) -> None:
        self._model = model
        self._by_request: weakref.WeakKeyDictionary[RequestState[Adapter], Array] = (
            weakref.WeakKeyDictionary()
        )

    def for_chunks(self, chunks: Chunks[Adapter]) -> list[Array]:
        """Returns [axes, tokens] position ids for each chunk."""
        positions = []
        for chunk in chunks:
            state = chunk.sequence.output.state
            if state not in self._by_request:
                length = len(chunk.sequence.prompt) + chunk.sequence.max_tokens
                self._by_request[state] = self._model.positions(state.request.images, length)
            positions.append(self._by_request[state][:, chunk.start : chunk.stop])
        return positions
