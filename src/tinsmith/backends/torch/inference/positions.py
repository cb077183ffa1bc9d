"""The positions that a model is given for a step's tokens. An image's patches may lie on a grid."""

import weakref

from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array
from tinsmith.inference.request import RequestState
from tinsmith.inference.sampler import Chunks


class Positions:
    """Those of a request's tokens are worked out once, as images make that slow."""

    def __init__(self, model: TorchModel) -> None:
        self._model = model
        self._known: weakref.WeakKeyDictionary[RequestState[Adapter], Array] = (
            weakref.WeakKeyDictionary()
        )

    def of(self, chunks: Chunks[Adapter]) -> list[Array]:
        """Returns [axes, tokens] for each chunk."""
        positions = []
        for chunk in chunks:
            sequence, state = chunk.sequence, chunk.sequence.output.state
            if state not in self._known:
                length = len(sequence.prompt) + sequence.max_tokens
                self._known[state] = self._model.positions(state.request.images, length)
            positions.append(self._known[state][:, chunk.start : chunk.stop])
        return positions
