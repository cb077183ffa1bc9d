"""The built-in `Sampler`: runs the scheduler's steps on the model that also trains."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.sampling.job import Draft
from tinsmith.backends.sampling.sampler import BuiltInSampler, Chunks, Drawn
from tinsmith.backends.sampling.scoring import Answer, Question
from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.caches import OwnCache, PooledCache
from tinsmith.backends.torch.decoding_copy import DecodingCopy
from tinsmith.backends.torch.device import is_out_of_memory, upload
from tinsmith.backends.torch.device_weights import DeviceWeights
from tinsmith.backends.torch.draw import draw, draw_many
from tinsmith.backends.torch.frozen import ALL_ROWS, Routing, Source
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import ScoredTokens
from tinsmith.planning.scheduler import Lane


class TorchSampler(BuiltInSampler[Adapter]):
    def __init__(self, model: BaseModel, settings: TorchSettings, tokenizer: Tokenizer | None) -> None:
        if settings.cuda_graphs and model.device.type != "cuda":
            raise UserError(f"cuda_graphs needs a CUDA device, but the model is on {model.device}")
        self._model = model
        self._cache = PooledCache(model, settings) if model.is_packed else OwnCache(model, settings)
        self._copy = DecodingCopy(model, self._cache.fused.decoder if self._cache.fused else None)
        super().__init__(
            self._cache.scheduler,
            DeviceWeights(model),
            tokenizer,
            eos_tokens=model.eos_tokens,
            capacity=self._cache.capacity,
            context_length=model.info.context_length,
            splits_prompts=model.splits_prompts,
        )

    def _mixes(self, adapter: Adapter | None) -> bool:
        return self._model.mixes_tenants and not (adapter and adapter.parameters)

    def _forget(self, version: int) -> None:
        self._cache.forget(version)

    def _is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    @torch.inference_mode()
    def _run(self, chunks: Chunks[Adapter]) -> Drawn:
        source = self._copy.prepare(chunks)
        counts = [len(chunk.tokens) for chunk in chunks]
        hidden = self._cache.forward(chunks, _routing([chunk.lane for chunk in chunks], counts, source))
        lanes, rows, row = [], [], 0
        for chunk, count in zip(chunks, counts, strict=True):
            if chunk.lane.score_from is not None:
                routing = _routing([chunk.lane], [1], source)
                self._score(chunk, functools.partial(self._answer, hidden[row:], routing))
            row += count
            lanes += chunk.drawing
            rows += [row - 1] * len(chunk.drawing)
        if not lanes:
            return Drawn()
        hidden = hidden.index_select(0, upload(np.array(rows), hidden.device))
        logits = self._model.head.logits(hidden, _routing(lanes, [1] * len(lanes), source))
        return _draw(lanes, logits.log_softmax(1))

    def _answer(self, hidden: Tensor, routing: Routing, rows: slice, question: Question) -> Answer:
        model, draws = self._model, None
        logprobs = model.head.logits(hidden[rows], routing).log_softmax(1)
        if question.points.size:
            drawn = draw_many(logprobs, question.points, question.temperature)
            draws = ScoredTokens(drawn.cpu().numpy(), logprobs.gather(1, drawn).cpu().numpy())
        ids = model.vision.vocabulary_ids(question.tokens) if model.vision else question.tokens
        asked = logprobs.gather(1, torch.tensor(ids, dtype=torch.int64, device=model.device))
        return Answer(asked.cpu().numpy(), _top(logprobs, question.top_k), draws)


def _draw(lanes: Sequence[Lane[Draft[Adapter]]], logprobs: Tensor) -> Drawn:
    requests = [lane.owner.job.request for lane in lanes]
    tokens = draw(logprobs, [request.params for request in requests], [lane.owner.stream for lane in lanes])
    tokens.clamp_(max=logprobs.shape[1] - 1)  # a row of NaN may have picked padding
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return Drawn(tokens.tolist(), chosen.tolist(), _top(logprobs, max(request.top_logprobs for request in requests)))


def _top(logprobs: Tensor, count: int) -> ScoredTokens | None:
    if not count:
        return None
    values, tokens = logprobs.topk(count)
    return ScoredTokens(tokens.cpu().numpy(), values.cpu().numpy())


def _routing(lanes: Sequence[Lane[Draft[Adapter]]], counts: Sequence[int], source: Source) -> Routing:
    """Lanes of one version are next to each other, and lane i has `counts[i]` rows."""
    routes, start = [], 0
    for adapter, run in itertools.groupby(zip(lanes, counts, strict=True), lambda pair: pair[0].owner.job.adapter):
        stop = start + sum(count for _, count in run)
        if adapter:
            routes.append((ALL_ROWS if stop - start == sum(counts) else slice(start, stop), adapter))
        start = stop
    return Routing(routes, source)
