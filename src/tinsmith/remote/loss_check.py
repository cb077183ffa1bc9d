"""Finds out, by forward passes alone, whether a server's loss computes what ours does."""

import math
from collections.abc import Sequence

import numpy as np

from tinsmith.core.training import Array, Datum
from tinsmith.losses.registry import Loss
from tinsmith.remote.losses import SendBatch, ServerLoss, loss_values, read_outputs
from tinsmith.remote.session import RefusedError

PROBE_TOKENS = np.arange(10, 19)  # These ids are in any vocabulary.
PROBE_DATUM = Datum(PROBE_TOKENS[:-1], {"target_tokens": PROBE_TOKENS[1:]})

# A batch has a datum for each of these, so that ratios lie on both sides of any clipping bound,
# both for a token and for a whole sequence.
_LOG_RATIOS = (-2.5, -0.7, -0.3, -0.1, -0.002, 0.002, 0.1, 0.3, 0.7, 1.5, 2.5)
# The tolerance is relative to the size of the terms. Float32 rounds a hundred times finer.
_TOLERANCE = 2e-5


async def make_probe_batches(send: SendBatch, loss: Loss) -> list[list[Datum]]:
    """Returns batches on which a server's loss shows any way in which it differs from ours.

    Each sign of the advantages has a batch of its own, so that two errors cannot cancel. With
    advantages of zero, even a small KL or entropy term shows.
    """
    result = await read_outputs(send, [PROBE_DATUM])
    (model_output,) = result.values if loss.reads == "values" and result.values else result.logprobs
    input_names = loss.required + loss.optional
    if loss.kl_loss_coef or loss.reads_entropy:
        signs = [1, -1, 0]
    elif "advantages" in input_names:
        signs = [1, -1]
    else:
        signs = [1]
    rng = np.random.default_rng(0)
    batches = []
    for sign in signs:
        batch = []
        for log_ratio in _LOG_RATIOS:
            inputs = _random_inputs(rng, model_output, sign, log_ratio)
            selected = {name: inputs[name].astype(np.float32) for name in input_names}
            batch.append(Datum(PROBE_DATUM.tokens, {**selected, **PROBE_DATUM.inputs}))
        batches.append(batch)
    return batches


def _random_inputs(
    rng: np.random.Generator, model_output: Array, advantage_sign: int, log_ratio: float
) -> dict[str, Array]:
    """Returns every input that a loss may read, for `PROBE_DATUM`. Each has shape [tokens]."""
    shape = model_output.shape

    def below_output(distance: float) -> Array:
        return model_output - distance * rng.uniform(0.5, 1.5, shape)

    is_counted = np.arange(len(model_output)) >= 2  # The first two stand for a prompt.
    return {
        **PROBE_DATUM.inputs,
        "weights": is_counted * rng.uniform(0.5, 2, shape),
        "advantages": advantage_sign * rng.uniform(0.5, 2, shape),
        "sequence_ratio_mask": is_counted,
        "logprobs": below_output(log_ratio),
        "reference_logprobs": below_output(0.5),
        "values": below_output(log_ratio),
        "returns": below_output(rng.choice([-1, 1])),
    }


async def find_mismatch(
    send: SendBatch, server_loss: ServerLoss, loss: Loss, batches: Sequence[Sequence[Datum]]
) -> str | None:
    """Returns why the server's loss cannot stand for ours, or None if it can."""
    for data in batches:
        try:
            result = await server_loss.run(send, data, backward=False)
        except RefusedError as error:
            return str(error)
        name = server_loss.spec.name
        if "loss:sum" not in result.metrics:
            # Every server has `cross_entropy`, and without it there would be no way to train.
            return None if name == "cross_entropy" else "it reports no loss to check"
        outputs = result.values if loss.reads == "values" else result.logprobs
        if outputs is None:
            return "it reports no values"
        if loss.reads_entropy and "entropy:sum" not in result.metrics:
            return "it reports no entropy"
        entropy_term = -loss.entropy_loss_coef * result.metrics.get("entropy:sum", 0.0)
        terms = [*loss_values(loss, outputs, data), entropy_term]
        reported = result.metrics["loss:sum"]
        expected = sum(terms)
        if not math.isclose(reported, expected, abs_tol=_TOLERANCE * sum(map(abs, terms))):
            return f"its {name} gives {reported:.6g} where ours gives {expected:.6g}"
    return None
