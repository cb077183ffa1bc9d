"""A mixture of experts: the router, and each device's experts on the tokens that chose them."""

import jax
import jax.numpy as jnp
from flax import nnx

from tinsmith.backends.jax.mesh import EXPERT, TENSOR
from tinsmith.backends.jax.model.config import MoEConfig
from tinsmith.backends.jax.model.grouped_matmul import grouped_matmul
from tinsmith.backends.jax.model.layers import MLP, einsum, save_for_backward
from tinsmith.backends.jax.model.scope import Scope, WeightSpec


class TopKRouter(nnx.Module):
    """Chooses each token's experts: by softmax, or as DeepSeek does if the config has groups."""

    def __init__(self, scope: Scope, moe: MoEConfig) -> None:
        self.moe = moe
        is_grouped = bool(moe.num_groups)
        shape = moe.num_experts, scope.config.hidden_size
        self.weight = scope.param("weight", WeightSpec(shape, (None, None), keep_fp32=is_grouped))
        bias_spec = WeightSpec((moe.num_experts,), (None,), keep_fp32=True, trainable=False)
        self.score_bias = scope.param("e_score_correction_bias", bias_spec) if is_grouped else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each token's experts and their routing weights, both [tokens, top_k]."""
        weight = self.weight[...]
        logits = save_for_backward(einsum("ti,ei->te", x.astype(weight.dtype), weight, jnp.float32))
        if self.score_bias is None:
            scores = jax.nn.softmax(logits)
            selection_scores = scores
        else:
            # The bias balances the load. It changes which experts are chosen, but not their
            # weights.
            scores = jax.nn.sigmoid(logits)
            selection_scores = self._mask_to_best_groups(scores + self.score_bias[...])
        _, expert_ids = jax.lax.top_k(jax.lax.stop_gradient(selection_scores), self.moe.top_k)
        expert_ids = save_for_backward(expert_ids)
        routing_weights = jnp.take_along_axis(scores, expert_ids, 1)
        if self.moe.norm_topk_prob:
            routing_weights /= routing_weights.sum(1, keepdims=True) + 1e-20
        return expert_ids, routing_weights * self.moe.routed_scaling_factor

    def _mask_to_best_groups(self, scores: jax.Array) -> jax.Array:
        """Sets scores outside the best groups to -inf. A group scores the sum of its best two."""
        grouped = scores.reshape(len(scores), self.moe.num_groups, -1)
        best_two, _ = jax.lax.top_k(grouped, 2)
        _, best_groups = jax.lax.top_k(best_two.sum(-1), self.moe.top_k_groups)
        is_allowed = (best_groups[:, :, None] == jnp.arange(self.moe.num_groups)).any(1)
        return jnp.where(is_allowed[:, :, None], grouped, -jnp.inf).reshape(scores.shape)


class ExpertWeights(nnx.Module):
    """One projection's matrices for all the experts, followed by any LoRA factors and scale."""

    def __init__(self, scope: Scope, name: str, spec: WeightSpec) -> None:
        matrices = scope.param(name, spec)
        lora_factors = scope[name].lora_factors("train_mlp", spec)
        self.params = nnx.List([matrices, *lora_factors])
        self.lora_scale = nnx.data(scope.lora_scale if lora_factors else None)
        all_axes = [spec.axes]
        if lora_factors:
            all_axes += [*(factor.axes for factor in spec.lora_specs().values()), ()]
        self.partition_specs = tuple(scope.mesh.spec(*axes) for axes in all_axes)

    def arrays(self) -> tuple[jax.Array, ...]:
        arrays = tuple(param[...] for param in self.params)
        return arrays if self.lora_scale is None else (*arrays, self.lora_scale)


class SparseMoE(nnx.Module):
    """The routed experts, and DeepSeek's shared ones.

    Every device sees all of its replica's tokens, and computes the part of their output that its
    own experts contribute. The parts are then summed, so no token is dropped or sent elsewhere.
    """

    def __init__(self, scope: Scope, moe: MoEConfig) -> None:
        self.mesh = scope.mesh
        hidden_size = scope.config.hidden_size
        gate_up_spec = WeightSpec(
            (moe.num_experts, 2, moe.intermediate_size, hidden_size), ("experts", None, "mlp", None)
        )
        down_spec = WeightSpec(
            (moe.num_experts, hidden_size, moe.intermediate_size), ("experts", None, "mlp")
        )
        self.gate_up_proj = ExpertWeights(scope["experts"], "gate_up_proj", gate_up_spec)
        self.down_proj = ExpertWeights(scope["experts"], "down_proj", down_spec)
        self.router = TopKRouter(scope["gate"], moe)
        self.shared_experts = (
            MLP(scope["shared_experts"], moe.shared_intermediate_size) if moe.num_groups else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        by_token = self.mesh.spec(self.mesh.token_axis(len(x)))
        weight_specs = self.gate_up_proj.partition_specs, self.down_proj.partition_specs
        run_experts = self.mesh.shard_map(
            self._run_local_experts, (by_token, by_token, by_token, *weight_specs), by_token
        )
        expert_ids, routing_weights = self.router(x)
        output: jax.Array = run_experts(
            x, expert_ids, routing_weights, self.gate_up_proj.arrays(), self.down_proj.arrays()
        )
        return output + self.shared_experts(x) if self.shared_experts else output

    def _run_local_experts(
        self,
        x: jax.Array,
        expert_ids: jax.Array,
        routing_weights: jax.Array,
        gate_up_proj: tuple[jax.Array, ...],
        down_proj: tuple[jax.Array, ...],
    ) -> jax.Array:
        """Runs on one device's shards, with a row for each pair of a token and a chosen expert.

        `gate_up_proj` and `down_proj` are `ExpertWeights.arrays`. Returns [tokens, hidden_size].
        """
        num_tokens, top_k = expert_ids.shape
        num_local_experts = len(down_proj[0])
        is_sharded = self.mesh.size > 1
        first_expert = num_local_experts * jax.lax.axis_index(EXPERT) if is_sharded else 0
        local_ids = expert_ids.ravel() - first_expert
        # The rows for other devices' experts sort to the end, where they are in no group.
        is_local = (local_ids >= 0) & (local_ids < num_local_experts)
        local_ids = jnp.where(is_local, local_ids, num_local_experts)
        order = save_for_backward(jnp.argsort(local_ids))
        counts = jnp.bincount(local_ids, length=num_local_experts + 1)
        group_sizes = save_for_backward(counts[:num_local_experts])

        gate_up = self._project(x[order // top_k], group_sizes, *gate_up_proj)
        gate, up = jnp.split(gate_up, 2, -1)
        sorted_outputs = self._project(jax.nn.silu(gate) * up, group_sizes, *down_proj)

        inverse_order = save_for_backward(jnp.argsort(order))
        outputs = sorted_outputs[inverse_order].reshape(num_tokens, top_k, -1)
        output = (outputs * routing_weights[:, :, None]).sum(1).astype(x.dtype)
        return jax.lax.psum(output, (EXPERT, TENSOR)) if is_sharded else output

    def _project(
        self, rows: jax.Array, group_sizes: jax.Array, weight: jax.Array, *lora: jax.Array
    ) -> jax.Array:
        """Applies each expert's linear layer, with its LoRA, to that expert's group of rows."""

        def matmul(x: jax.Array, matrices: jax.Array) -> jax.Array:
            matrices = matrices.reshape(len(group_sizes), -1, matrices.shape[-1])
            return grouped_matmul(x, matrices, group_sizes, self.mesh.platform)

        output = matmul(rows, weight)
        if lora:
            lora_a, lora_b, scale = lora
            low_rank = matmul(rows, lora_a)
            scaled = (low_rank * scale).astype(low_rank.dtype)
            output += matmul(save_for_backward(scaled), lora_b)
        return save_for_backward(output)
