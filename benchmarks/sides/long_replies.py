"""A peer for replies of thousands of tokens: `transformers` + PEFT, with the adapter merged while
it generates.
"""

import asyncio
import copy
import dataclasses

import torch
from transformers import ContinuousBatchingConfig, StoppingCriteriaList

from benchmarks.models import Setup
from benchmarks.sides.plain import Plain
from benchmarks.workloads import Example

_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}


class LongReplies(Plain):
    WAYS = ("generate", "continuous batching")

    def __init__(self, setup: Setup) -> None:
        super().__init__(dataclasses.replace(setup, micro_batch=1))
        self._merges = not setup.quantization  # Merging would round the adapter to 4 bits.

    def sample_by(self, way: str, replies: list[tuple[list[int], int]]) -> list[Example]:
        """Takes each reply's prompt and length."""
        if self._merges:
            self._model.merge_adapter()
        try:
            sampled = (
                self._generate(replies) if way == "generate" else self._batch_continuously(replies)
            )
        finally:
            if self._merges:
                self._model.unmerge_adapter()
        if list(map(len, sampled)) != [length for _, length in replies]:
            raise RuntimeError("its replies do not have the lengths that were asked for")
        return [
            Example(prompt + reply, len(prompt))
            for (prompt, _), reply in zip(replies, sampled, strict=True)
        ]

    def train_alone(self, examples: list[Example]) -> None:
        """Takes one sequence at a time, with gradient checkpointing, without which the longest does
        not fit.
        """
        self._model.gradient_checkpointing_enable({"use_reentrant": False})
        self._model.train()
        asyncio.run(self.train(0, examples))

    def _generate(self, replies: list[tuple[list[int], int]]) -> list[list[int]]:
        prompts = torch.tensor([prompt for prompt, _ in replies], device=self._device)
        stops = prompts.shape[1] + torch.tensor(
            [length for _, length in replies], device=self._device
        )
        output = self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=max(length for _, length in replies),
            stopping_criteria=StoppingCriteriaList(
                [lambda tokens, *_, **__: stops <= tokens.shape[1]]
            ),
            **_SAMPLING,
        )
        return [
            row[prompts.shape[1] : stop]
            for row, stop in zip(output.tolist(), stops.tolist(), strict=True)
        ]

    def _batch_continuously(self, replies: list[tuple[list[int], int]]) -> list[list[int]]:
        model = self._model.get_base_model()
        config = copy.deepcopy(model.generation_config)
        own_attention = model.config._attn_implementation
        config.update(**_SAMPLING, eos_token_id=-1)
        # Its cache takes nearly all free memory, which on a CPU the system needs too.
        batching = ContinuousBatchingConfig(
            max_memory_percent=0.1 if model.device.type == "cpu" else None
        )
        try:
            with model.continuous_batching_context_manager(
                config, continuous_batching_config=batching
            ) as manager:
                ids = [
                    manager.add_request(prompt, max_new_tokens=length) for prompt, length in replies
                ]
                results = {}
                while len(results) < len(ids) and manager.is_running():
                    result = manager.get_result(timeout=1)
                    if result and result.is_finished():
                        results[result.request_id] = result.generated_tokens
        finally:
            model.set_attn_implementation(own_attention)
        return [results[each] for each in ids]
