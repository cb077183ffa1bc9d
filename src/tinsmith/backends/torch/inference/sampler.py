"""The built-in `Sampler`: runs the scheduler's steps on the model that also trains."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.device import (
    device_guard,
    download,
    is_out_of_memory,
    return_cached_memory,
    synchronize,
    upload,
    upload_all,
)
from tinsmith.backends.torch.inference.adapter_routing import AdapterRouter, StepAdapters
from tinsmith.backends.torch.inference.device_adapters import DeviceAdapters
from tinsmith.backends.torch.inference.hf_cache_runner import HFCacheRunner
from tinsmith.backends.torch.inference.paged_runner import PagedRunner
from tinsmith.backends.torch.inference.sampling import sample, sample_many, sample_with_kernel
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.cuda_graphs import check_graphs, why_no_graphs
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import (
    SampleRequest,
    SampleResult,
    SamplerStats,
    ScoredTokens,
    TokenCallback,
)
from tinsmith.core.weights import Policy, Weights
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.inference.sampler import BuiltInSampler, Chunks, SamplerOutput
from tinsmith.inference.sampling_batch import SamplingBatch

_LEAST_CACHE_SHARE = (
    0.05  # of its capacity, which training leaves if it can, for requests that arrive meanwhile
)
_RESIZE_TOLERANCE = 0.03
_MOST_ADAPTER_SHARE = (
    0.25  # of the pool, which is cleared at once for the weights of queued requests
)


class TorchSampler(BuiltInSampler[Adapter]):
    """On the fast path it is also the memory pool's `ElasticCache`, which another model's thread may call."""

    def __init__(
        self,
        model: TorchModel,
        settings: TorchSettings,
        tokenizer: Tokenizer | None,
        *,
        elastic: bool = True,
    ) -> None:
        """Unless it is `elastic`, its cache keeps to a fixed share of a GPU's memory."""
        name = model.info.name
        self._model = model
        self._pool = model.memory_pool
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        self._router = AdapterRouter(
            model, fused=settings.uses("fused_decoding", name, model.why_not_fused)
        )
        self._sampling_kernel = not model.kernels.why_not("sampling")
        wants_graphs = settings.uses("cuda_graphs", name, why_no_graphs(model))
        self.paged = PagedRunner(model, settings, elastic=elastic) if model.is_packed else None
        self._runner = self.paged or HFCacheRunner(model, settings)
        self._device_adapters = DeviceAdapters(model)
        super().__init__(
            self._runner.scheduler,
            self._device_adapters,
            tokenizer,
            eos_tokens=model.eos_tokens,
            capacity=self._runner.capacity,
            context_length=model.info.context_length,
            splits_prompts=model.splits_prompts,
            run_ahead=model.is_packed and settings.runs_ahead_on(model.device),
        )
        if self.paged:
            self._pool.add_cache(self)
        if wants_graphs:
            settings.uses("cuda_graphs", name, check_graphs(self, model))
            self.scheduler.stats = SamplerStats()

    def add(
        self,
        request_id: int,
        policy: Policy,
        request: SampleRequest,
        on_token: TokenCallback | None = None,
    ) -> None:
        with self._exclusive():
            super().add(request_id, policy, request, on_token)

    def cancel(self, request_id: int) -> None:
        with self._exclusive():
            super().cancel(request_id)

    def step(self) -> Mapping[int, SampleResult | Exception]:
        with self._exclusive():
            outcomes = super().step()
            self.stats.cache_tokens = (
                self.paged.cache.slots.capacity if self.paged else self.capacity
            )
            return outcomes

    def wait_for_device(self) -> None:
        synchronize(self._model.device)

    @property
    def cache_bytes(self) -> int:
        assert self.paged is not None
        return self.paged.cache.slots.capacity * self.paged.token_bytes

    @property
    def least_bytes(self) -> int:
        assert self.paged is not None
        return (
            self.paged.working_bytes
            + int(_LEAST_CACHE_SHARE * self.capacity) * self.paged.token_bytes
        )

    def demanded_bytes(self) -> int:
        assert self.paged is not None
        with self._exclusive():
            slots = min(self.paged.scheduler.demand(), self.capacity)
        return max(self.paged.working_bytes + slots * self.paged.token_bytes, self.least_bytes)

    def limit_bytes(self, most: float) -> None:
        with self._exclusive():
            self._limit_slots(self._slots_within(most))

    def limit_slots(self, limit: int) -> None:
        with self._exclusive():
            self._limit_slots(limit)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """It must not be entered twice."""
        with (
            self._turnstile
        ):  # so that a thread which steps all the time cannot keep the lock from one that waits
            self._lock.acquire()
        try:
            with torch.inference_mode(), device_guard(self._model.device):
                yield
        finally:
            self._lock.release()

    def _slots_within(self, most_bytes: float) -> int:
        """A resize copies the cache and ends its graphs, so small changes are left to the working memory's slack."""
        assert self.paged is not None
        token_bytes, present = self.paged.token_bytes, self.paged.cache.slots.capacity
        limit = min(
            max(int(most_bytes - self.paged.working_bytes) // token_bytes, 0), self.capacity
        )
        tolerance = min(
            self.paged.working_bytes // 4 // token_bytes, int(_RESIZE_TOLERANCE * limit)
        )
        if abs(limit - present) <= tolerance and limit < self.capacity:
            return present
        return limit - tolerance // 2 if limit < present else limit

    def _limit_slots(self, limit: int) -> None:
        assert self.paged is not None
        if limit < self.paged.cache.slots.capacity:
            self._drain()
            self._drop_dead_versions()
        self.paged.cache.set_limit(limit, self.paged.scheduler)

    def _reserve_adapter_memory(self, wanted: set[Weights]) -> None:
        if not self.paged:
            return
        most = _MOST_ADAPTER_SHARE * self._pool.total()
        copies = [
            self._device_adapters.device_bytes(each)
            for each in wanted
            if not self._device_adapters.is_loaded(each)
        ]
        slots = self._router.slot_bytes_needed([each.spec for each in wanted])
        self._pool.claim(self, min(sum(copies), max([most, *copies])) + min(slots, most))
        self._limit_slots(self._slots_within(self._pool.share()))

    def _cache_will_grow(self) -> bool:
        return self._pool.is_lending

    def _can_share_batch(self, adapter: Adapter | None) -> bool:
        return self._model.mixes_adapters and not (adapter and adapter.parameters)

    def _drop_version(self, version: int) -> None:
        if self.paged:
            self.paged.cache.slots.drop_version(version)

    def _is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def _recover_from_out_of_memory(self, chunks: Chunks[Adapter]) -> None:
        super()._recover_from_out_of_memory(chunks)
        return_cached_memory(
            self._model.device
        )  # cuBLAS and Triton cannot use the blocks that PyTorch keeps

    def _launch(self, chunks: Chunks[Adapter]) -> Callable[[], SamplerOutput]:
        adapters = self._router.prepare(chunks)
        settings = SamplingBatch.from_chunks(chunks, self._model.info.vocab_size)
        sampling = [sequence for chunk in chunks for sequence in chunk.sampling]
        versions = [sequence.version for sequence in sampling]
        try:
            replayed = self.paged.replay(chunks, adapters, settings) if self.paged else None
            if replayed:
                hidden, tokens, logprobs = replayed
                logits = None
            else:
                hidden = self._forward(chunks, adapters)
                if not sampling:
                    return SamplerOutput
                logits = self._model.head.logits(hidden, adapters.routing(versions))
                tokens, logprobs = self._sample(logits, settings)
        except Exception:
            if self.paged:
                self.paged.cache.forget_table()
            raise
        results = [tokens, logprobs]
        top_count = max(sequence.output.state.request.top_logprobs for sequence in sampling)
        if top_count:
            logits = (
                self._model.head.logits(hidden, adapters.routing(versions))
                if logits is None
                else logits
            )
            results += logits.log_softmax(1).topk(top_count)
        read = functools.partial(_output, download(results))
        if self.paged:
            self.paged.last_tokens = tokens
        return read

    def _forward(self, chunks: Chunks[Adapter], adapters: StepAdapters) -> Tensor:
        """Runs the model and scores prompts. Returns the hidden state of each sequence that samples."""
        versions = [chunk.sequence.version for chunk in chunks for _ in chunk.tokens]
        hidden = self._runner.forward(chunks, adapters.routing(versions))
        rows, stop = [], 0
        for chunk in chunks:
            start, stop = stop, stop + len(chunk.tokens)
            if chunk.sequence.score_from is not None:
                self._score_prompt(
                    chunk,
                    functools.partial(
                        self._prompt_logprobs, hidden[start:], adapters, versions[start]
                    ),
                )
            rows += [stop - 1] * len(chunk.sampling)
        if rows == list(range(stop)):
            return hidden
        return hidden.index_select(0, upload(np.array(rows, np.int64), hidden.device))

    def _sample(self, logits: Tensor, settings: SamplingBatch) -> tuple[Tensor, Tensor]:
        if self._sampling_kernel:
            return sample_with_kernel(logits, upload_all(settings, logits.device))
        return sample(logits, settings)

    def _prompt_logprobs(
        self, hidden: Tensor, adapters: StepAdapters, version: int, rows: slice, query: LogprobQuery
    ) -> LogprobResult:
        model, hidden = self._model, hidden[rows]
        logprobs = model.head.logits(hidden, adapters.routing([version] * len(hidden))).log_softmax(
            1
        )
        ids = model.vision.vocabulary_ids(query.tokens) if model.vision else query.tokens
        drawn = (
            sample_many(logprobs, query.points, query.temperature)
            if query.points.size
            else ids[:, :0]
        )
        drawn = torch.as_tensor(drawn, dtype=torch.int64, device=model.device)
        asked = logprobs.gather(1, upload(ids.astype(np.int64), model.device))
        read = download([asked, drawn, logprobs.gather(1, drawn), *logprobs.topk(query.top_k)])
        asked_logprobs, drawn_tokens, drawn_logprobs, top_logprobs, top_tokens = read()
        top = ScoredTokens(top_tokens, top_logprobs) if query.top_k else None
        draws = ScoredTokens(drawn_tokens, drawn_logprobs) if query.points.size else None
        return LogprobResult(asked_logprobs, top, draws)


def _output(read: Callable[[], list[np.ndarray]]) -> SamplerOutput:
    tokens, logprobs, *top = read()
    return SamplerOutput(
        tokens.tolist(), logprobs.tolist(), ScoredTokens(top[1], top[0]) if top else None
    )
