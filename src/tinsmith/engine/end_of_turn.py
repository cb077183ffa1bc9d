"""Initializes an adapter so that it can learn an end-of-turn token that its base model never saw.

Pretraining leaves the output head's rows for unused tokens all but equal. No change to the layers
can then raise one of those tokens above the others, and an adapter on the head that starts at zero
needs hundreds of steps to. So the head's adapter starts as the rank-1 update that swaps the token's
row with that of EOS, which the model already knows when to write.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.formats.output_head import open_head
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.formats.peft_layout import LORA_A, LORA_B

logger = logging.getLogger(__name__)

# Two rows with a higher cosine similarity are taken to be untrained. In SmolLM2, unused tokens are
# above 0.999 with each other, and common ones are below 0.85.
_UNTRAINED_COSINE = 0.95
_ROWS_PER_CHUNK = 4096
# The usual norm of a row of LoRA's A, whose entries are uniform within 1/sqrt(in_features).
_LORA_A_ROW_NORM = 1 / math.sqrt(3)

# Reads the output head's rows from `start` to `stop`, as [rows, hidden_size].
_RowReader: TypeAlias = Callable[[int, int], Array]


def initial_adapter(
    base_model: str,
    metadata: ModelMetadata,
    spec: ModelSpec,
    chat: ChatFormat,
    tokenizer_eos: int | None,
) -> Weights | None:
    """Returns a new adapter that swaps the output rows of `chat.end_of_turn` and EOS.

    Returns None, for the usual initialization, unless the end of turn is an untrained token.
    """
    token = chat.end_of_turn
    head = next((target for target in metadata.targets if target.group == "train_unembed"), None)
    if token is None or head is None or not 0 <= token < head.out_features:
        return None
    eos = _choose_eos([tokenizer_eos, *sorted(metadata.eos_tokens)], token, head.out_features)
    if eos is None:
        return None
    difference = _row_difference_if_untrained(base_model, head, token, eos)  # [hidden_size]
    if difference is None:
        return None
    logger.info(
        "The base model has not learned the end of turn, token %d, "
        "so its output head is adapted too.",
        token,
    )
    spec = dataclasses.replace(spec, train_unembed=True)
    if spec.modules is not None and head.name not in spec.modules:
        spec = dataclasses.replace(spec, modules=(*spec.modules, head.name))
    layout = ParameterLayout(spec, metadata)
    flat_weights = layout.initial(lambda name: np.empty(0))  # An adapter copies no base parameter.
    tensors = layout.arrays(flat_weights)
    lora_a = tensors[head.name + LORA_A]  # [rank, hidden_size]
    lora_b = tensors[head.name + LORA_B]  # [vocab_size, rank]

    # The first rank-1 component, times LoRA's scaling, adds `difference` to the token's row.
    distance = float(np.linalg.norm(difference))
    coefficient = distance / _LORA_A_ROW_NORM / spec.scale
    lora_a[0] = difference * (_LORA_A_ROW_NORM / distance)
    lora_b[token, 0] = coefficient
    if not chat.plain_text:  # Training on plain text needs EOS as it is.
        lora_b[eos, 0] = -coefficient
    return Weights(spec, tensors, chat=chat)


def _choose_eos(candidates: list[int | None], end_of_turn: int, vocab_size: int) -> int | None:
    """Returns the first candidate that is in the vocabulary and is not the end of turn itself."""
    for candidate in candidates:
        if candidate is not None and candidate != end_of_turn and candidate < vocab_size:
            return candidate
    return None


def _row_difference_if_untrained(
    base_model: str, head: LoRATarget, token: int, eos: int
) -> Array | None:
    """Returns EOS's output row minus the token's, if EOS has been trained and the token has not."""
    vocab_size = head.out_features
    try:
        with open_head(base_model, head) as read_rows:
            if not _is_untrained(read_rows, vocab_size, token):
                return None
            if _is_untrained(read_rows, vocab_size, eos):
                return None
            difference: Array = read_rows(eos, eos + 1)[0] - read_rows(token, token + 1)[0]
            return difference
    except OSError:
        logger.warning(
            "The weights of %s are not on this machine, "
            "so it is not known whether it has learned the end of turn. "
            "If it is not an instruct model, download it here too.",
            base_model,
        )
        return None


def _is_untrained(read_rows: _RowReader, vocab_size: int, token: int) -> bool:
    """Returns whether a token's row is zero, or points the same way as another token's."""
    row = read_rows(token, token + 1)[0]
    row_norm = np.linalg.norm(row)
    if row_norm == 0:
        return True
    num_aligned = 0  # This counts the token's own row too.
    for start in range(0, vocab_size, _ROWS_PER_CHUNK):
        chunk = read_rows(start, start + _ROWS_PER_CHUNK)
        thresholds = _UNTRAINED_COSINE * row_norm * np.linalg.norm(chunk, axis=1)
        num_aligned += int(np.count_nonzero(chunk @ row > thresholds))
        if num_aligned > 1:
            return True
    return False
