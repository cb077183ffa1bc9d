"""What the journals of all models share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from tinsmith.core.commands import Command, EncodedReply
from tinsmith.engine.journal.autosave import Autosaver
from tinsmith.engine.journal.poison_requests import PoisonRequestGuard
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.samplers import SamplerRegistry
from tinsmith.engine.sessions import SessionRegistry
from tinsmith.store.scratch import ScratchSpace


@dataclass(frozen=True)
class JournalContext:
    """The parts of the server that a journal calls. None of them calls the journal back."""

    # Gives a command its place in its model's queue at once. Any error becomes the reply.
    start_command: Callable[[Command], Awaitable[EncodedReply]]
    # Says whether a client may still ask for the reply to the request with this id.
    is_reply_wanted: Callable[[str], bool]
    engines: EngineRegistry
    sessions: SessionRegistry
    samplers: SamplerRegistry
    scratch: ScratchSpace
    poison_guard: PoisonRequestGuard
    autosaver: Autosaver
    min_snapshot_interval: float  # In seconds, between two snapshots of one model.
    # Each of these holds a copy of a model in memory, so a periodic snapshot waits for the others.
    snapshots_in_progress: set[asyncio.Task[None]] = field(default_factory=set)
