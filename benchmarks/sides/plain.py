"""A peer: `transformers` + PEFT in process, as most people would write it."""

import peft
import torch
import transformers
from torch.nn import functional

from benchmarks.measure.memory import own_peak
from benchmarks.models import Setup
from benchmarks.workloads import LEARNING_RATE, RANK, Example, Rollout
from tinsmith.backends.torch.quantization.library import bitsandbytes

_MICRO_BATCH = 8


def lora_config() -> peft.LoraConfig:
    return peft.LoraConfig(
        r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )


def load_quantized(setup: Setup) -> transformers.PreTrainedModel:
    """Loads the model as QLoRA's users do, with `BitsAndBytesConfig`."""
    linear_class = bitsandbytes().nn.Linear4bit
    device, dtype = setup.place()
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=setup.quantization, bnb_4bit_compute_dtype=dtype
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        setup.model, dtype=dtype, device_map=device, quantization_config=config
    )
    for module in model.modules():
        if isinstance(module, linear_class):
            module.support_avx512bf16_for_cpu = False  # That layout has no backward pass.
    return model


class Plain:
    def __init__(self, setup: Setup) -> None:
        self._micro_batch = setup.micro_batch or _MICRO_BATCH
        base = load_quantized(setup) if setup.quantization else setup.load()
        self._model = peft.get_peft_model(base, lora_config()).eval()
        self._model.generation_config.eos_token_id = None
        self._device = self._model.device
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            trained, LEARNING_RATE, (0.9, 0.95), 1e-12, 0.0, fused=True
        )

    async def train(self, tenant: int, examples: list[Example]) -> float:
        total = torch.zeros((), device=self._device)
        for start in range(0, len(examples), self._micro_batch):
            batch = examples[start : start + self._micro_batch]
            width = max(len(example.tokens) for example in batch)
            tokens = self._padded([example.tokens for example in batch], width)
            weights = self._padded([example.weights() for example in batch], width - 1)
            # Padding is on the right, where causal attention needs no mask and so takes its fastest
            # path.
            kept = width - min(example.reply_start for example in batch)
            logits = self._model(
                input_ids=tokens[:, :-1], logits_to_keep=kept, use_cache=False
            ).logits
            losses = functional.cross_entropy(
                logits.flatten(0, 1).float(), tokens[:, -kept:].flatten(), reduction="none"
            )
            loss = losses @ weights[:, -kept:].flatten()
            loss.backward()
            total += loss.detach()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total.item()

    async def sample(self, tenant: int, work: Rollout) -> list[list[int]]:
        prompts = torch.tensor(work.prompts, device=self._device)
        output = self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            max_new_tokens=work.max_tokens,
            num_return_sequences=work.samples,
            pad_token_id=0,
        )
        return output[:, prompts.shape[1] :].tolist()

    def close(self) -> int:
        return own_peak()

    def _padded(self, rows: list[list[int]] | list[list[float]], width: int) -> torch.Tensor:
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=self._device)
