"""Writes a checkpoint as a whole model, and measures how far that is from what was trained."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tinsmith.chat.introspection.dummy_chats import DummyRenderer
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.training import Array
from tinsmith.export.base_model import public_name
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.store.checkpoints.base_model_check import check_fingerprint
from tinsmith.store.checkpoints.files import CheckpointManifest

if TYPE_CHECKING:
    from tinsmith.backends.torch.merge import Merger

logger = logging.getLogger(__name__)

_SAMPLE_QUESTION = "A shop sells 3 tins for $12. What do 7 tins cost, and why is tin used for cans?"
_SAMPLE_ANSWER = (
    "One tin costs 12 / 3 = 4 dollars, so 7 tins cost 7 * 4 = 28 dollars. Cans are really made of "
    "steel. A thin coat of tin keeps the steel from rusting, and it does not harm the food."
)
_MAX_SAMPLE_TOKENS = 160


@dataclass(frozen=True)
class BaseWeights:
    """A base model's weights, as training or a merge has them."""

    location: str  # A Hub name or a folder.
    dtype: str  # That of its files.
    rounded_to_nf4: bool
    published_quantization: str | None  # The method that its own files are quantised with.

    @property
    def quantization(self) -> str | None:
        return "nf4" if self.rounded_to_nf4 else self.published_quantization


@dataclass(frozen=True)
class Distance:
    """How far two models' log-probabilities are apart on the tokens of a sample text."""

    mean: float
    largest: float

    @classmethod
    def between(cls, one: Array, other: Array) -> "Distance":
        differences = np.abs(one - other)
        return cls(float(differences.mean()), float(differences.max()))


@dataclass(frozen=True)
class MergeReport:
    """What a whole model was made from, and how far it is from the trained one."""

    trained_on: BaseWeights
    merged_into: BaseWeights
    dtype: str
    rounding_error: float  # As a share of what training changed in the weights.
    num_tokens: int
    # From the trained model to the export, and to its base. Both are None if scoring failed.
    to_export: Distance | None
    to_base: Distance | None

    def sentences(self, base_name: str) -> list[str]:
        """Returns the report in words, which call the base that it was merged into `base_name`."""
        base = base_name
        if self.merged_into.quantization:
            base = f"{base_name}, dequantised from {self.merged_into.quantization}"
        if self.merged_into == self.trained_on:
            sentences = [f"Merged in {self.dtype} into the weights that it was trained on: {base}."]
        else:
            trained_on = f"weights in {self.trained_on.quantization}"
            if self.trained_on.location != self.merged_into.location:
                trained_on += f", from `{public_name(self.trained_on.location)}`"
            sentences = [f"Merged in {self.dtype} into {base}. It was trained on {trained_on}."]
        if self.to_export and self.to_base:
            sentences.append(
                f"On {self.num_tokens} tokens of a sample text, its log-probabilities differ from "
                f"the trained model's by {self.to_export.mean:.2g} on average, and "
                f"{self.to_export.largest:.2g} at most. Training moved them by "
                f"{self.to_base.mean:.2g} on average."
            )
        if self.rounding_error:
            sentences.append(
                f"Rounding to {self.dtype} leaves an error of {100 * self.rounding_error:.0f}% "
                "of what training changed in the weights."
            )
        return sentences


def choose_bases(
    manifest: CheckpointManifest, trained_on: str, base_model: str, *, into_original: bool
) -> tuple[BaseWeights, BaseWeights]:
    """Returns the weights that a checkpoint was trained on, and those to merge it into.

    `trained_on` is where the checkpoint says that its base is, and `base_model` is that or
    what the user names. No weights are read.
    """
    rounded_to_nf4 = manifest.base_quantization == "nf4"
    base = _find_base(base_model, rounded_to_nf4)
    if not into_original:
        return base, base
    if rounded_to_nf4:
        return base, replace(base, rounded_to_nf4=False)
    published = _find_base(trained_on, rounded_to_nf4=False)
    if not published.quantization:
        raise UserError("--merge-into original needs a checkpoint whose base was quantised")
    if base.quantization:
        raise UserError(
            f"{base.location} is quantised with {base.quantization}. For --merge-into original, "
            "name the model that it was made from with --base-model"
        )
    return published, base


def sample_tokens(tokenizer: Tokenizer | None) -> list[int]:
    """Returns the text on which a merge is measured, as a chat if the model has a template."""
    text = f"{_SAMPLE_QUESTION}\n{_SAMPLE_ANSWER}"
    if tokenizer is None:
        return list(text.encode())[:_MAX_SAMPLE_TOKENS]
    chat = DummyRenderer(tokenizer).render(
        {"role": "user", "content": _SAMPLE_QUESTION},
        {"role": "assistant", "content": _SAMPLE_ANSWER},
    )
    return tokenizer.encode(chat or text, add_special_tokens=not chat)[:_MAX_SAMPLE_TOKENS]


def write_model(
    manifest: CheckpointManifest,
    tensors: Mapping[str, Callable[[], Array]],
    bases: tuple[BaseWeights, BaseWeights],
    dtype: str,
    tokens: list[int],
    config_folder: Path,
    output: Path,
) -> MergeReport:
    """Writes the second of `choose_bases` with the checkpoint merged in, and compares the result.

    `config_folder` has its config and tokenizer. At most one model is in memory at a time.
    """
    trained_on, merged_into = bases
    exact_dtype = dtype if dtype == "float32" else trained_on.dtype
    merger = _load(trained_on, exact_dtype)
    scores = _Scores(tokens, manifest)
    scores.add("base", merger, {})
    scores.add("trained", merger, tensors)
    if (trained_on, exact_dtype) != (merged_into, dtype):
        del merger
        gc.collect()
        merger = _load(merged_into, dtype)
    merger.apply(manifest.spec, tensors)
    with error_prefix("the checkpoint"):
        recorded = manifest.base_fingerprint or fingerprint_of(manifest.base_model)
        actual = fingerprint_of(trained_on.location)
        check_fingerprint(manifest.base_model, recorded, trained_on.location, actual)
    scores.add("export", merger, {})
    merger.save(output, config_folder)
    if scores.failure:
        logger.warning("The merge could not be compared with the trained model: %s", scores.failure)
    return MergeReport(
        trained_on,
        merged_into,
        dtype,
        merger.rounding_error,
        num_tokens=len(tokens) - 1,
        to_export=scores.distance("trained", "export"),
        to_base=scores.distance("trained", "base"),
    )


class _Scores:
    """Several models' log-probabilities for one text. A failure to get them stops no export."""

    def __init__(self, tokens: list[int], manifest: CheckpointManifest) -> None:
        self._tokens = tokens
        self._spec = manifest.spec
        self._logprobs: dict[str, Array] = {}
        self.failure = ""

    def add(self, name: str, merger: "Merger", unmerged: Mapping[str, Callable[[], Array]]) -> None:
        try:
            self._logprobs[name] = merger.score(self._tokens, self._spec, unmerged)
        except Exception as error:  # A model with an unexpected structure can fail in any way.
            self.failure = f"{type(error).__name__}: {error}"

    def distance(self, one: str, other: str) -> Distance | None:
        if self.failure:
            return None
        return Distance.between(self._logprobs[one], self._logprobs[other])


def _find_base(location: str, rounded_to_nf4: bool) -> BaseWeights:
    # Importing the backend is slow, and exporting an adapter does not need it.
    from tinsmith.backends.common.pretrained import published_quantization, translate_load_errors
    from tinsmith.backends.torch.meta_model import read_config

    with _suggesting_base_model_flag(), translate_load_errors(location):
        config = read_config(location)
    # A vision model such as Qwen3.5 may state its dtype only for its language model.
    stated_dtype = config.dtype or config.get_text_config().dtype
    dtype = str(stated_dtype or "float32").removeprefix("torch.")
    return BaseWeights(location, dtype, rounded_to_nf4, published_quantization(config))


def _load(base: BaseWeights, dtype: str) -> "Merger":
    from tinsmith.backends.torch.merge import Merger

    with _suggesting_base_model_flag():
        return Merger(base.location, dtype, rounded_to_nf4=base.rounded_to_nf4)


@contextlib.contextmanager
def _suggesting_base_model_flag() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{reason}. Say where it is with --base-model") from error
