"""A mixture of experts: the router, and each device's experts on the rows that chose them."""

import jax
import jax.numpy as jnp
from flax import nnx

from tinsmith.backends.jax.mesh import EXPERT, TENSOR
from tinsmith.backends.jax.model.config import Mixture
from tinsmith.backends.jax.model.grouped_matmul import grouped_product
from tinsmith.backends.jax.model.layers import Mlp, kept, product
from tinsmith.backends.jax.model.scope import Scope, Slot, factor_slots
from tinsmith.core.weights import LORA_ALPHA


class Router(nnx.Module):
    def __init__(self, scope: Scope, mixture: Mixture) -> None:
        self.mixture = mixture
        shape = mixture.experts, scope.plan.model.width
        self.weight = scope.take("weight", Slot(shape, (None, None), precise=bool(mixture.groups)))
        balance = Slot(shape[:1], (None,), precise=True, trained=False)
        self.balance = scope.take("e_score_correction_bias", balance) if mixture.groups else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row's experts and their shares of its output, both [rows, choices]."""
        mixture, weight = self.mixture, self.weight[...]
        logits = kept(product("ti,ei->te", x.astype(weight.dtype), weight, jnp.float32))
        if self.balance is None:
            merits = scores = jax.nn.softmax(logits)
        else:
            scores = jax.nn.sigmoid(logits)
            merits = _in_best_groups(scores + self.balance[...], mixture)
        choices = kept(jax.lax.top_k(jax.lax.stop_gradient(merits), mixture.choices)[1])
        shares = jnp.take_along_axis(scores, choices, 1)
        if mixture.normalised:
            shares /= shares.sum(1, keepdims=True) + 1e-20
        return choices, shares * mixture.gain


def _in_best_groups(merits: jax.Array, mixture: Mixture) -> jax.Array:
    """A group is as good as its best two experts together."""
    grouped = merits.reshape(len(merits), mixture.groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), mixture.kept_groups)[1]
    allowed = (best[:, :, None] == jnp.arange(mixture.groups)).any(1)
    return jnp.where(allowed[:, :, None], grouped, -jnp.inf).reshape(merits.shape)


class Stack(nnx.Module):
    """A matrix for each expert, and perhaps LoRA's two."""

    def __init__(self, scope: Scope, name: str, slot: Slot) -> None:
        self.tensors = nnx.List([scope.take(name, slot), *scope[name].factors("train_mlp", slot)])
        slots = [slot, *factor_slots(slot).values()][: len(self.tensors)]
        self.specs = tuple(scope.plan.grid.spec(*each.axes) for each in slots)

    def arrays(self) -> tuple[jax.Array, ...]:
        return tuple(tensor[...] for tensor in self.tensors)


class Experts(nnx.Module):
    def __init__(self, scope: Scope, mixture: Mixture) -> None:
        self.grid, count, width = scope.plan.grid, mixture.experts, scope.plan.model.width
        up = Slot((count, 2, mixture.units, width), ("experts", None, "units", None))
        down = Slot((count, width, mixture.units), ("experts", None, "units"))
        self.up = Stack(scope["experts"], "gate_up_proj", up)
        self.down = Stack(scope["experts"], "down_proj", down)
        self.router = Router(scope["gate"], mixture)
        self.shared = Mlp(scope["shared_experts"], mixture.shared_units) if mixture.groups else None

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = self.grid.spec(self.grid.rows(len(x)))
        run = self.grid.locally(
            self._own_experts, (rows, rows, rows, self.up.specs, self.down.specs), rows
        )
        y: jax.Array = run(x, *self.router(x), self.up.arrays(), self.down.arrays())
        return y + self.shared(x) if self.shared else y

    def _own_experts(
        self,
        x: jax.Array,
        choices: jax.Array,
        shares: jax.Array,
        up: tuple[jax.Array, ...],
        down: tuple[jax.Array, ...],
    ) -> jax.Array:
        count, alone = len(down[0]), self.grid.mesh.size == 1
        own = choices.ravel() - (0 if alone else count * jax.lax.axis_index(EXPERT))
        own = jnp.where(
            (own >= 0) & (own < count), own, count
        )  # other devices' choices sort to the end
        order, sizes = kept(jnp.argsort(own)), kept(jnp.bincount(own, length=count + 1)[:count])

        def times(rows: jax.Array, matrices: jax.Array) -> jax.Array:
            flat = matrices.reshape(count, -1, matrices.shape[-1])
            return grouped_product(rows, flat, sizes, self.grid.platform)

        def through(rows: jax.Array, matrices: jax.Array, *factors: jax.Array) -> jax.Array:
            y = times(rows, matrices)
            if factors:
                a, b = factors
                y += times(kept(times(rows, a) * (LORA_ALPHA / a.shape[1])), b)
            return kept(y)

        gate, inner = jnp.split(through(x[order // choices.shape[1]], *up), 2, -1)
        by_row = through(jax.nn.silu(gate) * inner, *down)[kept(jnp.argsort(order))].reshape(
            *choices.shape, -1
        )
        y = (by_row * shares[:, :, None]).sum(1).astype(x.dtype)
        return y if alone else jax.lax.psum(y, (EXPERT, TENSOR))
