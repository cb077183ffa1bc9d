"""Starts an adapter so that it can learn an end of turn that its base model has never seen.

Pretraining leaves the output rows of unused tokens all but equal. No change to the layers can then raise one above the
others, and an adapter on the head that starts at zero needs hundreds of steps to. So the head's adapter starts as the
update of rank 1 that swaps the token's row with that of EOS, which the model already knows when to write.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable

import numpy as np

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import LORA_ALPHA, ModelSpec, Weights
from tinsmith.formats.output_head import open_head
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.formats.peft_layout import LORA_A, LORA_B

logger = logging.getLogger(__name__)

_TWIN_COSINE = (
    0.95  # in SmolLM2, unused tokens are above 0.999 with each other, and common ones below 0.85
)
_ROWS_AT_ONCE = 4096
_ROW_NORM_OF_A = 1 / math.sqrt(3)  # of a row that is uniform within 1/sqrt(inputs)


def initial_adapter(
    base_model: str,
    metadata: ModelMetadata,
    spec: ModelSpec,
    chat: ChatFormat,
    tokenizer_eos: int | None,
) -> Weights | None:
    """Returns a new adapter that includes the head, or None unless `chat.end_of_turn` is an untrained token."""
    token = chat.end_of_turn
    head = next((target for target in metadata.targets if target.group == "train_unembed"), None)
    if token is None or head is None or not 0 <= token < head.out_features:
        return None
    eos = _first_other(token, [tokenizer_eos, *sorted(metadata.eos_tokens)], head.out_features)
    difference = None if eos is None else _difference_if_untrained(base_model, head, token, eos)
    if difference is None:
        return None
    logger.info(
        "The base model has not learned the end of turn, token %d, "
        "so its output head is adapted too.",
        token,
    )
    spec = dataclasses.replace(spec, train_unembed=True)
    layout = ParameterLayout(spec, metadata)
    tensors = layout.arrays(
        layout.initial(lambda name: np.empty(0))
    )  # an adapter copies no base parameter
    distance = float(np.linalg.norm(difference))
    gain = distance / _ROW_NORM_OF_A / (LORA_ALPHA / spec.rank)
    tensors[head.name + LORA_A][0] = difference * (_ROW_NORM_OF_A / distance)
    tensors[head.name + LORA_B][token, 0] = gain
    if not chat.plain_text:  # which needs EOS as it is
        tensors[head.name + LORA_B][eos, 0] = -gain
    return Weights(spec, tensors, chat=chat)


def _first_other(token: int, candidates: Iterable[int | None], vocab_size: int) -> int | None:
    return next(
        (each for each in candidates if each is not None and each != token and each < vocab_size),
        None,
    )


def _difference_if_untrained(
    base_model: str, head: LoRATarget, token: int, eos: int
) -> Array | None:
    """Returns the row of EOS less the token's, if only EOS has been trained."""
    try:
        with open_head(base_model, head) as rows:
            if not _is_untrained(rows, head.out_features, token) or _is_untrained(
                rows, head.out_features, eos
            ):
                return None
            difference: Array = rows(eos, eos + 1)[0] - rows(token, token + 1)[0]
            return difference
    except OSError:
        logger.warning(
            "The weights of %s are not on this machine, "
            "so it is not known whether it has learned the end of turn. "
            "If it is not an instruct model, download it here too.",
            base_model,
        )
        return None


def _is_untrained(rows: Callable[[int, int], Array], vocab_size: int, token: int) -> bool:
    """Says whether the token's row is zero, or points the same way as another token's."""
    own = rows(token, token + 1)[0]
    own_norm = np.linalg.norm(own)
    if own_norm == 0:
        return True
    aligned = 0  # the token itself is one of them
    for start in range(0, vocab_size, _ROWS_AT_ONCE):
        chunk = rows(start, start + _ROWS_AT_ONCE)
        aligned += int(
            np.count_nonzero(chunk @ own > _TWIN_COSINE * own_norm * np.linalg.norm(chunk, axis=1))
        )
        if aligned > 1:
            return True
    return False
