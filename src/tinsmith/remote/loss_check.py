"""Finds out, by forward passes alone, whether a server's loss computes what ours does."""

import math
from collections.abc import Sequence

import numpy as np

from tinsmith.core.training import Array, Datum
from tinsmith.losses.registry import Loss
from tinsmith.remote.losses import NativeForm, Send, read_outputs, values_of
from tinsmith.remote.session import RefusedError

TOKENS = np.arange(10, 19)  # in any vocabulary
SEQUENCE = Datum(TOKENS[:-1], {"target_tokens": TOKENS[1:]})

# A datum for each, so that ratios lie on both sides of any bound, for a token and for a whole sequence.
_LOG_RATIOS = (-2.5, -0.7, -0.3, -0.1, -0.002, 0.002, 0.1, 0.3, 0.7, 1.5, 2.5)
_TOLERANCE = 2e-5  # of the size of the terms; float32 rounds a hundred times finer


async def probe_batches(send: Send, loss: Loss) -> list[list[Datum]]:
    """The signs of the advantages go apart, so that two errors cannot cancel. At zero, a small extra term shows."""
    read = await read_outputs(send, [SEQUENCE])
    (output,) = (read.values if loss.reads == "values" else None) or read.logprobs
    rng, names = np.random.default_rng(0), loss.required + loss.optional

    def datum(sign: int, log_ratio: float) -> Datum:
        def near(distance: float) -> Array:
            return output - distance * rng.uniform(0.5, 1.5, output.shape)

        counted = np.arange(len(output)) >= 2
        inputs = {
            **SEQUENCE.inputs,
            "weights": counted * rng.uniform(0.5, 2, output.shape),
            "advantages": sign * rng.uniform(0.5, 2, output.shape),
            "sequence_ratio_mask": counted,
            "logprobs": near(log_ratio),
            "reference_logprobs": near(0.5),
            "values": near(log_ratio),
            "returns": near(rng.choice([-1, 1])),
        }
        floats = {name: inputs[name].astype(np.float32) for name in names}
        return Datum(SEQUENCE.tokens, {**floats, **SEQUENCE.inputs})

    signs = (
        (1, -1, 0)
        if loss.kl_loss_coef or loss.reads_entropy
        else (1, -1)
        if "advantages" in names
        else (1,)
    )
    return [[datum(sign, log_ratio) for log_ratio in _LOG_RATIOS] for sign in signs]


async def objection(
    send: Send, form: NativeForm, loss: Loss, batches: Sequence[Sequence[Datum]]
) -> str | None:
    """Why the form is not our loss on this server, or None if it is."""
    for data in batches:
        try:
            result = await form.run(send, data, backward=False)
        except RefusedError as error:
            return str(error)
        if "loss:sum" not in result.metrics:
            # Every server has this one, and there is no other way to train.
            return None if form.spec.name == "cross_entropy" else "it reports no loss to check"
        outputs = result.values if loss.reads == "values" else result.logprobs
        if outputs is None or (loss.reads_entropy and "entropy:sum" not in result.metrics):
            return f"it reports no {'values' if outputs is None else 'entropy'}"
        terms = [
            *values_of(loss, outputs, data),
            -loss.entropy_loss_coef * result.metrics.get("entropy:sum", 0.0),
        ]
        theirs, ours = result.metrics["loss:sum"], sum(terms)
        if not math.isclose(theirs, ours, abs_tol=_TOLERANCE * sum(map(abs, terms))):
            return f"its {form.spec.name} gives {theirs:.6g} where ours gives {ours:.6g}"
    return None
