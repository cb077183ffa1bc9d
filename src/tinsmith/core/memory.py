"""What a run or a server asks of a device's memory, and the estimate of whether that fits."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec

logger = logging.getLogger(__name__)

_UNIT_BYTES = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) *(?:(?P<unit>[mgt]i?)b?)?")
_MAX_SIZE = 10**14


class LengthLimit(NamedTuple):
    """A setting that keeps a run's sequences within some length, and what else it does."""

    setting: str
    remark: str = ""


@dataclass(frozen=True)
class Workload:
    """The work on a device's base models. The default is a server's, which is not known yet."""

    trained: tuple[ModelSpec, ...] = ()
    sampled: tuple[ModelSpec, ...] = ()  # The weights beside the base's that the sampler holds.
    samples: bool = True  # Whether the sampler is used, if only to score tokens.
    shortest: int = 1  # No sequence has fewer tokens.
    longest: int = 1  # The most tokens that a sequence can have.
    # The most tokens in a held-out row, if the sampler sees only those and no training row.
    longest_scored: int | None = None
    batch_tokens: int = 1  # The most distinct tokens in a step's batch.
    has_fixed_specs: bool = False  # Whether a checkpoint decides the rank and the layers.
    # Returns the setting that limits sequences to a length, or None if none would leave a run.
    # A server has no such function, and its remedies are flags.
    limit_length: Callable[[int], LengthLimit | None] | None = None

    @property
    def is_server(self) -> bool:
        return self.limit_length is None

    def cached_tokens(self, tokens: int) -> int:
        """Returns the tokens that a KV cache must hold, if no sequence has more than `tokens`."""
        return min(tokens, self.longest_scored or tokens) if self.samples else 1


class MemoryPart(NamedTuple):
    """One line of an estimate, in bytes."""

    name: str
    needs: float  # On the smallest device that the work runs on.
    peak: float  # On this device, where memory to spare buys speed.
    remark: str = ""


class Remedy(NamedTuple):
    """Settings with which the same estimate finds that the work fits."""

    settings: str
    needs: float
    remark: str = ""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a workload needs on one device, or on each worker's."""

    subject: str  # The device, the dtype and the length, worded to follow "Memory".
    parts: Sequence[MemoryPart]  # The last is the total.
    problem: str | None  # Why the work does not fit, if it does not.
    is_hopeless: bool  # Whether even a lower bound is more than the device has.
    longest: int | None  # The most tokens in a sequence that fits, if that can be estimated.
    host_bytes: float  # The host's memory that such a sequence needs as well.
    context_length: int
    remedies: Sequence[Remedy]
    notes: Sequence[str]

    @property
    def total(self) -> MemoryPart:
        return self.parts[-1]

    def describe(self) -> str:
        """Returns the table, the verdict and any remedies, for a person to read."""
        lines = [f"Memory {self.subject}:", *self._table(), *self.notes, self._verdict()]
        if self.remedies:
            lines.append("Each of these makes it fit:")
            rows = [
                [remedy.settings, gigabytes(remedy.needs), remedy.remark]
                for remedy in self.remedies
            ]
            lines += _aligned(rows)
        elif self.problem:
            lines.append("No setting was found that makes it fit. Try a smaller model.")
        return "\n".join(lines)

    def enforce(self, subject: str) -> None:
        """Raises `UserError` if the work is hopeless, and warns if it is not expected to fit."""
        if self.is_hopeless:
            raise UserError(f"{subject} cannot fit, so no weights were fetched.\n{self.describe()}")
        if self.problem:
            logger.warning("By its estimate, %s may not fit.\n%s", subject, self.describe())

    def _table(self) -> list[str]:
        if self.problem:
            return _aligned(
                [[part.name, gigabytes(part.needs), part.remark] for part in self.parts]
            )
        rows = [["", "needs", "peak", ""]]
        for part in self.parts:
            peak = gigabytes(part.peak) if part.peak else ""
            rows.append([part.name, gigabytes(part.needs), peak, part.remark])
        return _aligned(rows)

    def _verdict(self) -> str:
        verdict = f"It does not fit: {self.problem}." if self.problem else "It fits."
        if not self.longest:
            return verdict
        longest = f"The longest sequence that fits has {self.longest:,} tokens"
        if self.longest == self.context_length:
            longest += ", the whole context"
        if self.host_bytes:
            longest += f", with {gigabytes(self.host_bytes)} of host memory"
        return f"{verdict}\n{longest}."


def gigabytes(size: float) -> str:
    """Returns a number of bytes as text, in the one unit that an estimate uses."""
    return f"{size / 1e9:,.2f} GB"


def rounded_down(tokens: int) -> int:
    """Returns a length with two significant digits, which is all that an estimate can claim."""
    step: int = 10 ** max(len(str(tokens)) - 2, 0)
    return tokens // step * step


def parse_memory(text: str) -> int:
    """Returns the bytes that `--memory` names. A bare number is in gigabytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    size = float(match["number"]) * _UNIT_BYTES[match["unit"] or "g"] if match else 0
    if not 1 <= size <= _MAX_SIZE:
        raise UserError(
            f"--memory must be a device's size, such as 24GB or 24GiB, not {text!r:.80}"
        )
    return int(size)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns indented lines, of rows that each have a label, some figures and a remark."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *figures, remark in rows:
        cells = [label.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark]
        lines.append("  ".join(["", *cells]).rstrip())
    return lines
