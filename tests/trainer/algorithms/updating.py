"""Made-up trajectories, and an `Updater` on a tiny model whose gradients can be read."""

import asyncio
import contextlib
import dataclasses

import numpy as np

from tests import tiny
from tests.backends.torch import torch_helpers
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.rows import Row
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelState
from tinsmith.engine.engine import Engine
from tinsmith.engine.local_service import LocalSamplingClient, LocalTrainingClient
from tinsmith.rollout.trajectory import Group, Trajectory, Turn
from tinsmith.trainer.algorithms.settings import AlgorithmSettings
from tinsmith.trainer.algorithms.update import Updater

NO_MOVEMENT = AdamParams(learning_rate=0, beta1=0)


def episode(rewards, lengths=3, *, seed=0, stop="stop", rewrites=False):
    """Returns a trajectory with a turn for each reward, and two tokens between turns.

    With `rewrites`, each prompt drops the earlier replies, so each turn is a segment of its own.
    """
    rng = np.random.default_rng(seed)
    turns = []
    context = np.array([5, 6, 7])
    for reward, length in np.broadcast(np.atleast_1d(rewards), lengths):
        tokens = tiny.tokens(rng, length)
        logprobs = rng.normal(-6, 0.3, length).astype(np.float32)
        turns.append(Turn(context, tokens, logprobs, stop, float(reward)))
        context = np.concatenate([context, tokens[:0] if rewrites else tokens, tiny.tokens(rng, 2)])
    return Trajectory(turns)


def group(*trajectories):
    return Group(Row([]), trajectories)


class RecordingClient(LocalTrainingClient):
    """A real training client that records each call, and the gradient of each step."""

    def __init__(self, engine, name):
        super().__init__(engine, name, ChatFormat())
        self._name = name
        self.prepared = []
        self.calls = []
        self.gradients = []

    async def prepare(self, loss):
        self.prepared.append(loss)
        await super().prepare(loss)

    async def forward_backward(self, data, loss, *, backward):
        self.calls.append((data, loss, backward))
        return await super().forward_backward(data, loss, backward=backward)

    async def optim_step(self, params):
        # With beta1 at zero, Adam's first moment is the gradient.
        result = await super().optim_step(dataclasses.replace(params, beta1=0))
        state = await self._engine.export(self._name, optimizer=True)
        self.gradients.append(state.optimizer.exp_avg)
        self.weights = state.weights
        return result


@dataclasses.dataclass
class StepOutcome:
    metrics: dict
    policy: RecordingClient
    critic: RecordingClient | None


def take_step(
    model,
    weights,
    groups,
    table=None,
    *,
    on_policy=True,
    adam=NO_MOVEMENT,
    critic=None,
    teacher=None,
    **backend,
):
    """Makes one update with the `[algorithm]` keys in `table`.

    `weights`, `critic` and `teacher` are adapters, and the reference is the base model.
    """
    settings = AlgorithmSettings.parse(table or {})

    async def run(engine):
        async def create_training_client(name, start):
            await engine.restore_model(name, ModelState(start))
            return RecordingClient(engine, name)

        policy = await create_training_client("policy", weights)
        critic_client = await create_training_client("critic", critic) if critic else None
        updater = Updater(
            settings,
            policy,
            critic=critic_client,
            reference=LocalSamplingClient(engine, None) if settings.needs_reference else None,
            teacher=LocalSamplingClient(engine, teacher) if teacher else None,
            on_policy=on_policy,
            max_tokens=10,
        )
        await updater.prepare()
        metrics, _ = await updater.update(
            groups, adam, adam if critic else None, np.random.default_rng(0)
        )
        assert all(type(value) is float and np.isfinite(value) for value in metrics.values())
        assert all(loss in policy.prepared for _, loss, backward in policy.calls if backward)
        return StepOutcome(metrics, policy, critic_client)

    with contextlib.closing(
        Engine(torch_helpers.backend(model, **backend), torch_helpers.sampler(model))
    ) as engine:
        return asyncio.run(run(engine))
