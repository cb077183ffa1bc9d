"""Splits a `forward_backward` request among the replicas, runs it, and merges their results."""

import dataclasses
import importlib.util
import inspect
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.backends.ray.launcher import WorkerGroupError
from tinsmith.backends.ray.worker import MicroBatchReply
from tinsmith.backends.ray.worker_group import WorkerGroup
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Datum, ForwardBackwardResult, LossSpec
from tinsmith.packing.outputs import OutputAccumulator
from tinsmith.packing.replicas import split_by_tokens
from tinsmith.system.tracebacks import is_users_file

# How many times the micro-batch size is halved, at each try after running out of memory. A try
# costs a restart, so the steps are long. At the last level every sequence runs alone.
SHRINK_LEVELS = (0, 1, 3, 24)


@dataclass(frozen=True, eq=False)
class SplitRequest:
    """A request split among the replicas. It is pickled, so that a replay finds it unchanged."""

    indices_by_replica: list[list[int]]  # into the request's data
    data_by_replica: list[bytes]
    loss: bytes
    backward: bool
    shrink: int  # one of `SHRINK_LEVELS`

    @classmethod
    def split(
        cls,
        data: Sequence[Datum],
        loss: LossSpec,
        num_replicas: int,
        *,
        backward: bool,
        shrink: int,
    ) -> "SplitRequest":
        """Gives each replica about as many tokens as the others."""
        indices_by_replica = split_by_tokens([datum.tokens for datum in data], num_replicas)
        data_by_replica = []
        for indices in indices_by_replica:
            replica_data = [data[index] for index in indices]
            data_by_replica.append(pickle.dumps(replica_data, pickle.HIGHEST_PROTOCOL))
        return cls(indices_by_replica, data_by_replica, _pickle_loss(loss), backward, shrink)

    @property
    def nbytes(self) -> int:
        return len(self.loss) + sum(map(len, self.data_by_replica))

    def with_smaller_micro_batches(self) -> "SplitRequest | None":
        """Returns the request at the next shrink level, or None if that could not help."""
        has_single_sequences = max(map(len, self.indices_by_replica)) <= 1
        # The first level is worth a try even then, because it also turns on recomputation.
        if self.shrink == SHRINK_LEVELS[-1] or (self.shrink and has_single_sequences):
            return None
        next_level = SHRINK_LEVELS[SHRINK_LEVELS.index(self.shrink) + 1]
        return dataclasses.replace(self, shrink=next_level)


class RequestAttempt:
    """One attempt to run a request on one worker group. It ends if that group does."""

    def __init__(
        self, attempt_id: int, workers: WorkerGroup, model_key: str, request: SplitRequest
    ) -> None:
        self.id = attempt_id
        self.workers = workers
        self._model_key = model_key
        self._request = request
        self._replies: list[MicroBatchReply] = []  # the latest, by rank

    def run_micro_batch(self, pause: Pause | None) -> bool:
        """Runs one micro-batch on every worker, and says whether there are more."""
        if self._replies:
            self._replies = self.workers.collective_rpc("run_micro_batch", self.id, pause=pause)
        else:
            self._replies = self._start(pause)
        if len({reply.done for reply in self._replies}) > 1:
            self.workers.close()
            raise WorkerGroupError("some workers ended a forward_backward before the others")
        return not self._replies[0].done

    def run_to_end(self, pause: Pause | None) -> None:
        while self.run_micro_batch(pause):
            pass

    def merged_outputs(self) -> OutputAccumulator:
        """Puts the replicas' results back in the order of the request, and sums their metrics."""
        accumulator = OutputAccumulator()
        for role, reply in zip(self.workers.roles, self._replies, strict=True):
            indices = self._request.indices_by_replica[role.replica]
            if not role.returns_results or not indices:
                continue
            result = reply.result
            assert result is not None
            sums = {name: value for name, value in result.metrics.items() if name.endswith(":sum")}
            accumulator.add(indices, _outputs_by_datum(result), sums)
            accumulator.computed_tokens += result.computed_tokens
        return accumulator

    def _start(self, pause: Pause | None) -> list[MicroBatchReply]:
        request = self._request
        data_by_rank = [(request.data_by_replica[role.replica],) for role in self.workers.roles]
        return self.workers.collective_rpc(
            "start_forward_backward",
            self.id,
            self._model_key,
            request.loss,
            request.backward,
            request.shrink,
            per_rank=data_by_rank,
            pause=pause,
        )


def _outputs_by_datum(result: ForwardBackwardResult) -> list[dict[str, Any]]:
    values: Sequence[Any] = result.values or [None] * len(result.logprobs)
    return [
        {"logprobs": logprobs, "values": value}
        for logprobs, value in zip(result.logprobs, values, strict=True)
    ]


def _pickle_loss(loss: LossSpec) -> bytes:
    """Pickles a user's own function as its code, since its file need not be on other nodes."""
    loss = dataclasses.replace(loss, config=dict(loss.config))
    try:
        if loss.formula is None or not importlib.util.find_spec("ray"):
            return pickle.dumps(loss)
        from ray import cloudpickle

        function = getattr(loss.formula, "func", loss.formula)  # inside a `functools.partial`
        module = inspect.getmodule(function)
        # A module with no file is treated as one of Python's own frozen modules.
        module_file = getattr(module, "__file__", None) or "<frozen"
        if not is_users_file(module_file):
            return bytes(cloudpickle.dumps(loss))
        cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(loss))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    except Exception as error:  # pickling runs the user's code
        raise UserError(f"the loss {loss.name} cannot be sent to the workers: {error}") from error
