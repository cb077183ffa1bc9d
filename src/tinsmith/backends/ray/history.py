"""What the driver keeps of a tenant, from which new workers can make it again: a state, and what came since."""

from tinsmith.backends.ray.forward_backward import Request
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec, ModelState

_REPLAY_SECONDS = 60
_REPLAY_BYTES = 2**28
_WORK_PER_CAPTURE = 10  # so that at most a tenth of the time goes to captures


class History:
    def __init__(self, key: str, spec: ModelSpec, state: ModelState | None = None) -> None:
        self.key = key  # its name on the workers
        self.spec = spec
        self.shrink = 0  # what its passes start with
        self.begin_at(state, 0)

    @property
    def is_long(self) -> bool:
        return self._seconds > self._allowed_seconds or self._bytes > _REPLAY_BYTES

    def begin_at(self, state: ModelState | None, capture_seconds: float) -> None:
        """Nothing may change the state afterwards. None is a new tenant's."""
        self.state = state
        self.since: list[Request | AdamParams] = []
        self._seconds, self._bytes = 0.0, 0
        self._allowed_seconds = max(_REPLAY_SECONDS, _WORK_PER_CAPTURE * capture_seconds)

    def postpone(self) -> None:
        """After a capture has failed, so that the next pass does not try again at once."""
        self._seconds, self._bytes = 0.0, 0

    def add(self, done: Request | AdamParams, seconds: float) -> None:
        self.since.append(done)
        self._seconds += seconds
        self._bytes += done.size if isinstance(done, Request) else 0
