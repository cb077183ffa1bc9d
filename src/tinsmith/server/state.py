"""Wires together the parts that a server's routes call."""

from dataclasses import dataclass

from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.journal.autosave import Autosaver
from tinsmith.engine.journal.context import JournalContext
from tinsmith.engine.journal.journal import Journal
from tinsmith.engine.journal.poison_requests import PoisonRequestGuard, sample_work_id
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.engine.samplers import SamplerInfo, SamplerRegistry
from tinsmith.engine.session_manager import SessionManager
from tinsmith.engine.sessions import SessionRegistry
from tinsmith.engine.uploads import UploadManager
from tinsmith.server.auth.access import Access
from tinsmith.server.backlog import Backlogs
from tinsmith.server.commands import CommandDispatcher
from tinsmith.server.futures import FutureRegistry
from tinsmith.store.journal.logs import JournalFolder
from tinsmith.store.store import Store


@dataclass(frozen=True)
class ServerState:
    """The parts of one running server. Each depends only on parts that are listed before it."""

    access: Access
    backlogs: Backlogs
    store: Store
    engines: EngineRegistry
    checkpoints: CheckpointManager
    uploads: UploadManager
    samplers: SamplerRegistry
    sessions: SessionRegistry
    futures: FutureRegistry
    poison_guard: PoisonRequestGuard
    journal: Journal
    session_manager: SessionManager

    async def sample(
        self, sampler: SamplerInfo, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        """Runs a sample for either API. It is not journalled, but a crash counts against it."""
        async with self.poison_guard.guard(sample_work_id(request)):
            return await self.samplers.sample(sampler, request, on_token)


def build_state(
    engines: EngineRegistry,
    store: Store,
    sampler_weights: SamplerWeightsCache,
    journal_folder: JournalFolder,
    access: Access,
    min_snapshot_interval: float,
) -> ServerState:
    """Builds a server's parts. Its sessions are restored later, by `serve`."""
    checkpoints = CheckpointManager(engines, store)
    uploads = UploadManager(engines, checkpoints, store)
    samplers = SamplerRegistry(engines, store, sampler_weights)
    sessions = SessionRegistry(engines, store, checkpoints, samplers)
    futures = FutureRegistry(scratch=store.scratch, is_session_offloaded=sessions.is_offloaded)
    poison_guard = PoisonRequestGuard(journal_folder.in_flight_log)
    journal_context = JournalContext(
        start_command=CommandDispatcher(sessions, checkpoints).start,
        is_reply_wanted=futures.has_request,
        engines=engines,
        sessions=sessions,
        samplers=samplers,
        scratch=store.scratch,
        poison_guard=poison_guard,
        autosaver=Autosaver(engines, checkpoints, store, poison_guard),
        min_snapshot_interval=min_snapshot_interval,
    )
    journal = Journal(journal_folder, journal_context)
    return ServerState(
        access=access,
        backlogs=Backlogs.for_limits(access.limits),
        store=store,
        engines=engines,
        checkpoints=checkpoints,
        uploads=uploads,
        samplers=samplers,
        sessions=sessions,
        futures=futures,
        poison_guard=poison_guard,
        journal=journal,
        session_manager=SessionManager(sessions, journal, engines, samplers, uploads, store),
    )
