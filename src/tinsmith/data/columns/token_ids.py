"""Reads a record that has token ids, and which of them are to be trained."""

from typing import Any

from tinsmith.core.rows import TokenizedExample
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource

_IGNORED = -100  # as a label
# Each has 1 for a token to train on. Where a record has several, a token is trained only if all of them say so.
_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "response_mask")
_WEIGHTS = ("weights", "loss_weights")


def read_tokenised(record: Record, source: DataSource) -> TokenizedExample:
    ids = record.nested(record.require("input_ids"))
    remedy = "loss_mask has 1 for each token to train on, and 0 for the rest"
    if not record.find(*_MASKS, *_WEIGHTS):
        record.require("loss_mask", "labels", remedy=remedy)
    if not (
        isinstance(ids, list | tuple)
        and ids
        and all(type(each) is int and each >= 0 for each in ids)
    ):
        raise record.error(f"input_ids should be a list of token ids, not {ids!r:.80}")

    masks = [_mask(record, key, len(ids)) for key in map(record.find, (*_MASKS, *_WEIGHTS)) if key]
    labels = record.find("labels")
    if labels:
        masks.append(_mask_of_labels(record, labels, ids))
    attention = record.find("attention_mask")
    attended = _mask(record, attention, len(ids)) if attention else [1] * len(ids)
    trained = [int(all(marks)) for marks in zip(attended, *masks, strict=True)]

    start = attended.index(1) if 1 in attended else 0
    end = start + sum(attended)
    if not all(attended[start:end]):
        raise record.error(
            "attention_mask has a 0 between two 1s. "
            "Padding is read only before and after the tokens"
        )
    _refuse_packing(record, source, start, end)
    # The model must not attend to padding at the start. That at the end comes after every target, and is never run.
    return TokenizedExample(list(ids[start:]), trained[start:], record.origin)


def _mask(record: Record, key: str, length: int) -> list[int]:
    mask = record.nested(key)
    if not (isinstance(mask, list | tuple) and all(each in (0, 1) for each in mask)):
        raise record.error(f"{key} should be a list of 0s and 1s, not {mask!r:.80}")
    if len(mask) != length:
        raise record.error(f"input_ids has {length} entries, but {key} has {len(mask)}")
    return [int(each) for each in mask]


def _mask_of_labels(record: Record, key: str, ids: Any) -> list[int]:
    labels = record.nested(key)
    aligned = isinstance(labels, list | tuple) and len(labels) == len(ids)
    if not (
        aligned
        and all(label in (token, _IGNORED) for label, token in zip(labels, ids, strict=True))
    ):
        raise record.error(
            "labels should repeat input_ids, unshifted, "
            f"with {_IGNORED} for each token to leave out"
        )
    return [int(label != _IGNORED) for label in labels]


def _refuse_packing(record: Record, source: DataSource, start: int, end: int) -> None:
    """Refuses several sequences in one row, since each would attend to those before it."""
    for name in ("position_ids", "seq_lengths"):
        key = record.find(name)
        if key is None:
            continue
        given = record.nested(key)
        if not isinstance(given, list | tuple):
            is_one_sequence = False
        elif name == "seq_lengths":
            is_one_sequence = len(given) <= 1
        else:
            is_one_sequence = list(given[start:end]) in (
                list(range(end - start)),
                list(range(start, end)),
            )
        if not is_one_sequence:
            raise record.error(
                f"{key} says that the row is several sequences, but it would be trained as one. "
                "Give each a row of "
                "its own, which the trainer packs itself. To train it as one, "
                f"give {source.how_to_ignore(key)}"
            )
