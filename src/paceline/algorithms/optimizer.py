"""The optimiser that algorithms share."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from paceline.maths import Schedule, value_at


@dataclass(frozen=True)
class Adam:
    """Its learning rate follows the run's environment steps, not its own count."""

    learning_rate: float | Schedule
    max_grad_norm: float | None = None
    epsilon: float = 1e-8

    def init(self, weights: Any) -> Any:
        # Adam starts at zero, and NumPy's zeros need no compiling.
        shapes = jax.eval_shape(optax.scale_by_adam().init, weights)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def step(self, weights: Any, gradients: Any, state: Any, steps: jax.Array) -> tuple[Any, Any]:
        if self.max_grad_norm is not None:
            scale = self.max_grad_norm / jax.numpy.maximum(optax.tree.norm(gradients), self.max_grad_norm)
            gradients = optax.tree.scale(scale, gradients)
        direction, state = optax.scale_by_adam(eps=self.epsilon).update(gradients, state)
        return optax.tree.add_scale(weights, -value_at(self.learning_rate, steps), direction), state
