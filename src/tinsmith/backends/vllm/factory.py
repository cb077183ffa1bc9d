"""Opens the sampler that an inference config describes."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from tinsmith.backends.vllm.managed.servers import Pool, start_pool
from tinsmith.backends.vllm.sampler import VllmSampler
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.protocols import Backend, ColocatedSampler, RemoteSampler, Tokenizer

logger = logging.getLogger(__name__)

_BUILT_IN_SIZES = ("kv_cache_tokens", "max_batch_sequences", "prefill_tokens")


@dataclass(frozen=True)
class _Sleeper:
    sampler: VllmSampler
    pool: Pool

    async def sleep(self) -> None:
        await (
            self.sampler.settle()
        )  # weights that were loaded into a sleeping server would crash it
        await self.pool.set_asleep(True)

    async def wake(self) -> None:
        await self.pool.set_asleep(False)


@contextlib.contextmanager
def open_sampler(
    options: ModelOptions, opened: LoadedBackend, tokenizer: Tokenizer | None
) -> Iterator[tuple[Backend, RemoteSampler, ColocatedSampler | None]]:
    settings, backend = InferenceSettings.from_mapping(options.inference_config), opened.backend
    for key in _BUILT_IN_SIZES:  # not refused, because a run's teacher may use the built-in sampler
        if options.backend_config.get(key) is not None:
            logger.warning("%s sizes the built-in sampler, and has no effect on vLLM.", key)
    client = functools.partial(VllmSampler, settings, backend.info, backend.metadata, tokenizer)
    if settings.managed is None:
        with contextlib.closing(client(settings.api_key(options.inference_api_key))) as sampler:
            yield backend, sampler, None
        return
    with (
        start_pool(
            settings.managed,
            options,
            opened.placements,
            settings.lora_base,
            experts=backend.metadata.has_experts,
        ) as pool,
        contextlib.closing(client(our_servers=pool.connect())) as sampler,
    ):
        yield backend, sampler, _Sleeper(sampler, pool) if settings.managed.colocate else None
