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

# with beta1 at zero, Adam's first moment is the gradient
STILL = AdamParams(learning_rate=0, beta1=0)


def episode(rewards, lengths=3, *, seed=0, stop="stop", rewrites=False):
    """A turn for each reward, with two tokens of observation between turns.

    `rewrites` drops the earlier replies.
    """
    rng, turns, context = np.random.default_rng(seed), [], np.array([5, 6, 7])
    for reward, length in np.broadcast(np.atleast_1d(rewards), lengths):
        tokens = tiny.tokens(rng, length)
        turns.append(
            Turn(
                context, tokens, rng.normal(-6, 0.3, length).astype(np.float32), stop, float(reward)
            )
        )
        context = np.concatenate([context, tokens[:0] if rewrites else tokens, tiny.tokens(rng, 2)])
    return Trajectory(turns)


def group(*trajectories):
    return Group(Row([]), trajectories)


class Watched(LocalTrainingClient):
    """A real training_client that notes each call, and the gradient of each step."""

    def __init__(self, engine, name):
        super().__init__(engine, name, ChatFormat())
        self.prepared, self.passes, self.gradients = [], [], []

    async def prepare(self, loss):
        self.prepared.append(loss)
        await super().prepare(loss)

    async def forward_backward(self, data, loss, *, backward):
        self.passes.append((data, loss, backward))
        return await super().forward_backward(data, loss, backward=backward)

    async def optim_step(self, params):
        result = await super().optim_step(dataclasses.replace(params, beta1=0))
        state = await self._engine.export(self._id, optimizer=True)
        self.gradients.append(state.optimizer.exp_avg)
        self.weights = state.weights
        return result


@dataclasses.dataclass
class Step:
    metrics: dict
    policy: Watched
    critic: Watched | None


def take_step(
    model,
    weights,
    groups,
    table=None,
    *,
    on_policy=True,
    adam=STILL,
    critic=None,
    teacher=None,
    **backend,
):
    """The reference is the base model. `weights`, `critic` and `teacher` are adapters."""
    settings = AlgorithmSettings.parse(table or {})

    async def run(engine):
        async def create_training_client(name, start):
            await engine.restore_model(name, ModelState(start))
            return Watched(engine, name)

        policy, valuer = (
            await create_training_client("policy", weights),
            critic and await create_training_client("critic", critic),
        )
        sources = {
            "reference": LocalSamplingClient(engine, None) if settings.needs_reference else None,
            "teacher": teacher and LocalSamplingClient(engine, teacher),
        }
        updater = Updater(
            settings, policy, critic=valuer, **sources, on_policy=on_policy, max_tokens=10
        )
        await updater.prepare()
        metrics, _ = await updater.update(
            groups, adam, adam if critic else None, np.random.default_rng(0)
        )
        assert all(type(value) is float and np.isfinite(value) for value in metrics.values())
        assert all(loss in policy.prepared for _, loss, backward in policy.passes if backward)
        return Step(metrics, policy, valuer)

    with contextlib.closing(
        Engine(torch_helpers.backend(model, **backend), torch_helpers.sampler(model))
    ) as engine:
        return asyncio.run(run(engine))
