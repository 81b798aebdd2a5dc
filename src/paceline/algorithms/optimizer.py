"""The optimiser that algorithms share."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paceline.maths import Schedule, value_at

_DECAY, _SQUARE_DECAY = 0.9, 0.999


class AdamState(NamedTuple):
    updates: Any
    mean: Any
    square: Any


@dataclass(frozen=True)
class Adam:
    """Kingma and Ba, 2015. Its learning rate follows the run's environment steps, not its own count.

    It equals Optax's, but folds both bias corrections into scalars, which saves passes over the weights.
    """

    learning_rate: float | Schedule
    max_grad_norm: float | None = None
    epsilon: float = 1e-8

    def init(self, weights: Any) -> AdamState:
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), weights)
        return AdamState(np.int32(0), zeros, zeros)

    def step(self, weights: Any, gradients: Any, state: AdamState, steps: jax.Array) -> tuple[Any, AdamState]:
        if self.max_grad_norm is not None:
            norm = jnp.sqrt(sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(gradients)))
            scale = self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm)
            gradients = jax.tree.map(lambda leaf: scale * leaf, gradients)
        mean = jax.tree.map(lambda old, new: _DECAY * old + (1 - _DECAY) * new, state.mean, gradients)
        square = jax.tree.map(
            lambda old, new: _SQUARE_DECAY * old + (1 - _SQUARE_DECAY) * new * new, state.square, gradients
        )
        updates = state.updates + 1
        bias, square_bias = (
            -jnp.expm1(updates.astype(jnp.float32) * math.log(each)) for each in (_DECAY, _SQUARE_DECAY)
        )
        size, epsilon = (
            value_at(self.learning_rate, steps) * jnp.sqrt(square_bias) / bias,
            self.epsilon * jnp.sqrt(square_bias),
        )
        weights = jax.tree.map(lambda weight, m, v: weight - size * m / (jnp.sqrt(v) + epsilon), weights, mean, square)
        return weights, AdamState(updates, mean, square)
