"""Opens the vLLM sampler that an inference config describes, and starts its servers if need be."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from tinsmith.backends.vllm.managed.servers import ManagedServers, start_servers
from tinsmith.backends.vllm.sampler import VllmSampler
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.protocols import Backend, ColocatedSampler, RemoteSampler, Tokenizer

logger = logging.getLogger(__name__)

_BUILT_IN_SAMPLER_KEYS = ("kv_cache_tokens", "max_batch_sequences", "prefill_tokens")


@dataclass(frozen=True)
class _ColocatedVllm:
    """The `ColocatedSampler` for managed servers that share the trainer's devices."""

    sampler: VllmSampler
    servers: ManagedServers

    async def sleep(self) -> None:
        # Weights that were loaded into a sleeping server would crash it.
        await self.sampler.wait_until_idle()
        await self.servers.set_asleep(True)

    async def wake(self) -> None:
        await self.servers.set_asleep(False)


@contextlib.contextmanager
def open_sampler(
    options: ModelOptions, loaded: LoadedBackend, tokenizer: Tokenizer | None
) -> Iterator[tuple[Backend, RemoteSampler, ColocatedSampler | None]]:
    """Yields `loaded.backend`, the sampler and, with `colocate`, a way to put vLLM to sleep."""
    settings = InferenceSettings.from_mapping(options.inference_config)
    backend = loaded.backend
    # These keys are not refused, because a run's teacher may use the built-in sampler.
    for key in _BUILT_IN_SAMPLER_KEYS:
        if options.backend_config.get(key) is not None:
            logger.warning("%s sizes the built-in sampler, and has no effect on vLLM.", key)
    make_sampler = functools.partial(
        VllmSampler, settings, backend.info, backend.metadata, tokenizer
    )
    if settings.managed is None:
        api_key = settings.api_key(options.inference_api_key)
        with contextlib.closing(make_sampler(api_key)) as sampler:
            yield backend, sampler, None
        return
    with (
        start_servers(
            settings.managed,
            options,
            loaded.placements,
            settings.lora_base,
            has_experts=backend.metadata.has_experts,
        ) as servers,
        contextlib.closing(make_sampler(managed_clients=servers.create_clients())) as sampler,
    ):
        colocated = _ColocatedVllm(sampler, servers) if settings.managed.colocate else None
        yield backend, sampler, colocated
