"""Reads a record that is tokenized already: its token ids, and which of them are trained."""

from collections.abc import Sequence
from typing import Any

from tinsmith.core.rows import TokenizedExample
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource

_IGNORE_INDEX = -100  # the label of a token that is not trained, as in `transformers`
# Each of these columns has 1 for a token to train on. If a record has several, a token is trained
# only where all of them have 1.
_MASK_COLUMNS = (
    "loss_mask",
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "response_mask",
    "weights",
    "loss_weights",
)


def read_tokenized(record: Record, source: DataSource) -> TokenizedExample:
    """Reads `input_ids` with its masks or `labels`, and drops any padding before the tokens."""
    ids = record.nested(record.require("input_ids"))
    if not record.find(*_MASK_COLUMNS):
        remedy = "loss_mask has 1 for each token to train on, and 0 for the rest"
        record.require("loss_mask", "labels", remedy=remedy)
    if not _is_token_list(ids):
        raise record.error(f"input_ids should be a list of token ids, not {ids!r:.80}")

    masks = [_read_mask(record, key, len(ids)) for key in record.find_all(*_MASK_COLUMNS)]
    labels_key = record.find("labels")
    if labels_key:
        masks.append(_mask_from_labels(record, labels_key, ids))
    attention_key = record.find("attention_mask")
    attended = _read_mask(record, attention_key, len(ids)) if attention_key else [1] * len(ids)
    loss_mask = [int(all(bits)) for bits in zip(attended, *masks, strict=True)]

    start = attended.index(1) if 1 in attended else 0
    end = start + sum(attended)
    if not all(attended[start:end]):
        raise record.error(
            "attention_mask has a 0 between two 1s. "
            "Padding is read only before and after the tokens"
        )
    _reject_packed_sequences(record, source, start, end)
    # The model must not attend to padding at the start. Padding at the end can stay, because it
    # comes after every target and is never run.
    return TokenizedExample(list(ids[start:]), loss_mask[start:], record.origin)


def _is_token_list(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and value):
        return False
    return all(type(token) is int and token >= 0 for token in value)


def _read_mask(record: Record, key: str, length: int) -> list[int]:
    mask = record.nested(key)
    if not (isinstance(mask, list | tuple) and all(bit in (0, 1) for bit in mask)):
        raise record.error(f"{key} should be a list of 0s and 1s, not {mask!r:.80}")
    if len(mask) != length:
        raise record.error(f"input_ids has {length} entries, but {key} has {len(mask)}")
    return [int(bit) for bit in mask]


def _mask_from_labels(record: Record, key: str, ids: Sequence[int]) -> list[int]:
    labels = record.nested(key)
    has_same_length = isinstance(labels, list | tuple) and len(labels) == len(ids)
    repeats_ids = has_same_length and all(
        label in (token, _IGNORE_INDEX) for label, token in zip(labels, ids, strict=True)
    )
    if not repeats_ids:
        raise record.error(
            "labels should repeat input_ids, unshifted, "
            f"with {_IGNORE_INDEX} for each token to leave out"
        )
    return [int(label != _IGNORE_INDEX) for label in labels]


def _reject_packed_sequences(record: Record, source: DataSource, start: int, end: int) -> None:
    """Raises `UserError` for several sequences in one row, since each would attend to the others.

    `start` and `end` bound the tokens that are not padding.
    """
    for name in ("position_ids", "seq_lengths"):
        key = record.find(name)
        if key is None:
            continue
        value = record.nested(key)
        if not isinstance(value, list | tuple):
            is_one_sequence = False
        elif name == "seq_lengths":
            is_one_sequence = len(value) <= 1
        else:
            # Positions may count from the first token, or from the padding before it.
            positions = tuple(value[start:end])
            is_one_sequence = positions in (tuple(range(end - start)), tuple(range(start, end)))
        if not is_one_sequence:
            raise record.error(
                f"{key} says that the row is several sequences, but it would be trained as one. "
                "Give each a row of its own, which the trainer packs itself. To train it as one, "
                f"give {source.how_to_ignore(key)}"
            )
