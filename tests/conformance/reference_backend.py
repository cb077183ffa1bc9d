"""A training backend made of `transformers`, PEFT and `torch.optim`, one sequence at a time.

Of our own code it uses only the loss formulas, which `tests/losses` checks by hand. It is what the
single-process PyTorch backend is compared with, and it handles dense models only.
"""

from collections import Counter

import torch

from tests import reference
from tinsmith.core.training import ForwardBackwardResult, OptimStepResult
from tinsmith.core.weights import VALUE_HEAD, ModelState, OptimizerState, Weights
from tinsmith.losses.formulas import Ops
from tinsmith.losses.registry import resolve_loss

_OPS = Ops(torch.exp, torch.where, torch.clamp, torch.detach)


class ReferenceBackend:
    """Has the methods of a `Backend` that the conformance suite compares. It holds one model."""

    def __init__(self, load_model):
        """`load_model` takes `Weights`, and returns the `transformers` or PEFT model for them."""
        self._load_model = load_model

    def restore(self, model_id, state):
        weights = state.weights
        self._spec = weights.spec
        self._model = self._load_model(weights)
        if weights.spec.is_lora:
            self._parameters = reference.lora_parameters(self._model)
        else:
            self._parameters = dict(self._model.named_parameters())
        for name, array in weights.tensors.items():
            if name.startswith(VALUE_HEAD):
                self._parameters[name] = torch.tensor(array, requires_grad=True)
        self._optimizer = torch.optim.AdamW(self._parameters.values())
        saved = state.optimizer
        for name, parameter in self._parameters.items():
            if state.gradient is not None:
                parameter.grad = torch.tensor(state.gradient[name])
            zeros = torch.zeros_like(parameter)
            self._optimizer.state[parameter] = {
                "step": torch.tensor(float(saved.steps if saved else 0)),
                "exp_avg": torch.tensor(saved.exp_avg[name]) if saved else zeros.clone(),
                "exp_avg_sq": torch.tensor(saved.exp_avg_sq[name]) if saved else zeros.clone(),
            }

    def forward_backward(self, model_id, data, loss, *, backward):
        loss = resolve_loss(loss)
        sums = Counter()
        all_outputs = []
        for datum in data:
            inputs = {name: torch.tensor(array) for name, array in datum.inputs.items()}
            outputs = self._forward(datum.tokens, inputs["target_tokens"])
            total = loss(_OPS, outputs[loss.reads], inputs, outputs["entropy"])
            if backward:
                total.backward()
            sums["loss:sum"] += total.item()
            if loss.reads_entropy:
                sums["entropy:sum"] += (outputs["entropy"] @ inputs["weights"]).item()
            all_outputs.append({name: tensor.detach().numpy() for name, tensor in outputs.items()})
            yield
        logprobs = [outputs["logprobs"] for outputs in all_outputs]
        values = [outputs["values"] for outputs in all_outputs] if self._spec.value_head else None
        return ForwardBackwardResult(logprobs, {**sums, **loss.metrics}, values)

    def step(self, model_id, params):
        parameters = self._parameters.values()
        had_gradient = any(parameter.grad is not None for parameter in parameters)
        norm = torch.nn.utils.clip_grad_norm_(parameters, params.grad_clip_norm or torch.inf)
        self._optimizer.param_groups[0].update(
            lr=params.learning_rate,
            betas=(params.beta1, params.beta2),
            eps=params.eps,
            weight_decay=params.weight_decay,
        )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return OptimStepResult(norm.item(), had_gradient)

    def snapshot(self, model_id, *, copy):
        def arrays(tensor_of):
            return {
                name: tensor_of(parameter).detach().numpy().copy()
                for name, parameter in self._parameters.items()
            }

        def gradient_of(parameter):
            return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

        state = self._optimizer.state
        optimizer = OptimizerState(
            int(next(iter(state.values()))["step"]),
            arrays(lambda parameter: state[parameter]["exp_avg"]),
            arrays(lambda parameter: state[parameter]["exp_avg_sq"]),
        )
        weights = Weights(self._spec, arrays(lambda parameter: parameter))
        return ModelState(weights, optimizer, arrays(gradient_of))

    def export(self, model_id, *, optimizer, copy=True):
        return self.snapshot(model_id, copy=True)

    def _forward(self, tokens, targets):
        output = self._model(input_ids=torch.tensor(tokens)[None], output_hidden_states=True)
        logprobs = output.logits[0].log_softmax(-1)
        outputs = {
            "logprobs": logprobs.gather(1, targets.view(len(tokens), -1)).view(targets.shape),
            "entropy": -(logprobs.exp() * logprobs).sum(1),
        }
        if self._spec.value_head:
            weight = self._parameters[f"{VALUE_HEAD}.weight"]
            bias = self._parameters[f"{VALUE_HEAD}.bias"]
            outputs["values"] = output.hidden_states[-1][0] @ weight[0] + bias
        return outputs
