"""A request's pass on a group of workers: cut into the replicas' shares, run, and put together again."""

import dataclasses
import importlib.util
import inspect
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.backends.ray.launcher import GroupError
from tinsmith.backends.ray.worker import Progress
from tinsmith.backends.ray.worker_group import WorkerGroup
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Datum, ForwardBackwardResult, LossSpec
from tinsmith.packing.outputs import OutputAccumulator
from tinsmith.packing.replicas import split_by_tokens
from tinsmith.system.tracebacks import is_users_file

# Each try costs a restart, so the steps are long. At the last, every sequence runs alone.
SHRINKS = (0, 1, 3, 24)


@dataclass(frozen=True, eq=False)
class Request:
    """All that a pass needs, as bytes, so that a replay finds it as it was."""

    members: list[list[int]]  # by replica
    shares: list[bytes]
    loss: bytes
    backward: bool
    shrink: int

    @classmethod
    def of(
        cls, data: Sequence[Datum], loss: LossSpec, replicas: int, *, backward: bool, shrink: int
    ) -> "Request":
        members = split_by_tokens([datum.tokens for datum in data], replicas)
        shares = [
            pickle.dumps([data[index] for index in each], pickle.HIGHEST_PROTOCOL)
            for each in members
        ]
        return cls(members, shares, _pickled(loss), backward, shrink)

    @property
    def size(self) -> int:
        return len(self.loss) + sum(map(len, self.shares))

    def smaller(self) -> "Request | None":
        """The same with smaller micro-batches, unless they can be no smaller."""
        if self.shrink == SHRINKS[-1] or (self.shrink and max(map(len, self.members)) <= 1):
            return None
        return dataclasses.replace(self, shrink=SHRINKS[SHRINKS.index(self.shrink) + 1])


class Run:
    """One attempt at a request. It lasts no longer than its workers."""

    def __init__(self, number: int, workers: WorkerGroup, key: str, request: Request) -> None:
        self.number = number
        self.workers = workers
        self._key = key
        self._request = request
        self._progress: list[Progress] = []

    def advance(self, pause: Pause | None) -> bool:
        """Runs a micro-batch, and says whether there are more."""
        workers, request = self.workers, self._request
        if self._progress:
            self._progress = workers.together("advance", workers.alike(self.number), pause)
        else:
            rest = request.loss, request.backward, request.shrink
            shares = [
                (self.number, self._key, request.shares[role.replica], *rest)
                for role in workers.roles
            ]
            self._progress = workers.together("begin", shares, pause)
        if len({each.done for each in self._progress}) > 1:
            workers.close()
            raise GroupError("some workers ended a pass before the others")
        return not self._progress[0].done

    def finish(self, pause: Pause | None) -> None:
        while self.advance(pause):
            pass

    def accumulator(self) -> OutputAccumulator:
        accumulator = OutputAccumulator()
        for role, (_, result) in zip(self.workers.roles, self._progress, strict=True):
            if role.reports and (members := self._request.members[role.replica]):
                assert result is not None
                sums = {
                    name: value for name, value in result.metrics.items() if name.endswith(":sum")
                }
                accumulator.add(members, _outputs(result), sums)
                accumulator.computed += result.computed_tokens
        return accumulator


def _outputs(result: ForwardBackwardResult) -> list[dict[str, Any]]:
    values: Sequence[Any] = result.values or [None] * len(result.logprobs)
    return [
        {"logprobs": logprobs, "values": value}
        for logprobs, value in zip(result.logprobs, values, strict=True)
    ]


def _pickled(loss: LossSpec) -> bytes:
    """A user's own function goes as its code, because its file need not be on the workers' nodes."""
    loss = dataclasses.replace(loss, config=dict(loss.config))
    try:
        if loss.formula is None or not importlib.util.find_spec("ray"):
            return pickle.dumps(loss)
        from ray import cloudpickle

        module = inspect.getmodule(getattr(loss.formula, "func", loss.formula))
        if not is_users_file(getattr(module, "__file__", None) or "<frozen"):
            return bytes(cloudpickle.dumps(loss))
        cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(loss))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    except Exception as error:  # pickling runs the user's code
        raise UserError(f"the loss {loss.name} cannot be sent to the workers: {error}") from error
