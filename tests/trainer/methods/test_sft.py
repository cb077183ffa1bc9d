"""One SFT step on a tiny model, against `transformers`."""

import asyncio

import numpy as np
import pytest
import torch

from tests import tiny
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.local_service import LocalService
from tinsmith.launch.engines import open_engine
from tinsmith.rollout.trajectory import Segment
from tinsmith.trainer.methods.sft import held_out_loss, train_step


@pytest.fixture(scope="module")
def service(model_folder):
    with open_engine(ModelOptions(str(model_folder), "cpu")) as (engine, _):
        yield LocalService(engine)


def batch():
    """Returns three examples, of two segments, none and one, with 40 targets in all."""
    rng = np.random.default_rng(0)
    segments = [
        Segment(tiny.tokens(rng, size), np.arange(size) >= start)
        for size, start in [(5, 4), (40, 3), (9, 7)]
    ]
    return [segments[:2], [], segments[2:]]


def test_a_step_has_the_loss_and_the_gradient_that_transformers_gives_a_padded_batch(service):
    model = tiny.model()
    ids = torch.zeros(3, 40, dtype=torch.long)
    labels = torch.full((3, 40), -100)
    for index, segment in enumerate(segment for example in batch() for segment in example):
        ids[index, : len(segment.tokens)] = torch.tensor(segment.tokens)
        labels[index, : len(segment.tokens)] = torch.tensor(
            np.where(segment.sampled, segment.tokens, -100)
        )
    loss = model(ids, labels=labels).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))

    async def run():
        training_client = await service.create_training_client(ModelSpec(rank=0))
        before = await held_out_loss(await training_client.publish(in_flight=False), batch())
        metrics = await train_step(training_client, batch(), AdamParams(1e-3))
        return (
            before,
            metrics,
            await held_out_loss(await training_client.publish(in_flight=False), batch()),
        )

    before, metrics, after = asyncio.run(run())
    assert metrics == pytest.approx(
        {"loss": loss.item(), "grad_norm": norm.item(), "tokens": 40}, rel=1e-5
    )
    assert after < before == pytest.approx(loss.item(), rel=1e-5)


def test_divergence_and_an_empty_batch_stop_with_a_reason(service):
    async def run():
        training_client = await service.create_training_client(ModelSpec(rank=4))
        with pytest.raises(UserError, match="no token to train on"):
            await train_step(training_client, [[]], AdamParams())
        await train_step(training_client, batch(), AdamParams(1e37))
        with pytest.raises(UserError, match="gradient is not finite"):
            await train_step(training_client, batch(), AdamParams())

    asyncio.run(run())
