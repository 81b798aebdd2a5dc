"""Heads that give each action a distribution of returns, and act on its mean."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from paceline.data.spaces import Spaces
from paceline.maths.quantiles import midpoints
from paceline.networks.mlp import ACTIVATIONS, Dense
from paceline.networks.values import Vector, action_values, combinations, greedy

Outcomes = Float[Array, "batch action atom"]
COSINES = 64
# Adam moves every weight at one rate, so a small scale gives the fractions the far slower one that FQF needs.
PROPOSAL_SCALE = 0.01


class Atoms(eqx.Module):
    """For each action: the logits of fixed returns, or with no `support` the returns at fixed fractions."""

    mlp: Any
    architecture: Any = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> None:
        self.mlp = architecture.mlp(inputs, (combinations(spaces) + architecture.dueling) * architecture.atoms, rng)
        self.architecture, self.spaces = architecture, spaces

    @property
    def support(self) -> np.ndarray:
        return np.linspace(*self.architecture.support, self.architecture.atoms, dtype=np.float32)  # type: ignore[call-overload]

    def outcomes(self, vector: Vector) -> Outcomes:
        return action_values(
            self.mlp(vector).reshape(len(vector), -1, self.architecture.atoms), self.architecture.dueling
        )

    def __call__(self, vector: Vector) -> Any:
        outcomes = self.outcomes(vector)
        return greedy(
            jax.nn.softmax(outcomes) @ self.support if self.architecture.support else outcomes.mean(2), self.spaces
        )


class Implicit(eqx.Module):
    """The return at any fraction (Dabney et al., 2018, section 3.1). With a `proposal`, it chooses its own."""

    trunk: Any
    embedding: Dense
    mlp: Any
    proposal: Dense | None
    architecture: Any = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> None:
        # The fraction comes in before the last hidden layer, or after an only one.
        sizes = (inputs, *architecture.hidden)[: max(len(architecture.hidden), 2)]
        later = (sizes[-1], *architecture.hidden[len(sizes) - 1 :], combinations(spaces) + architecture.dueling)
        self.trunk = architecture.layers(sizes, rng) if len(sizes) > 1 else None
        self.embedding, self.mlp = Dense(COSINES, sizes[-1], rng, None), architecture.layers(later, rng)
        self.proposal = Dense(sizes[-1], architecture.atoms, rng, 0.01) if architecture.head == "fractions" else None
        self.architecture, self.spaces = architecture, spaces

    @property
    def passes(self) -> int:
        """What a row costs, in passes through its weights. The work between the products outweighs those."""
        return 12 * self.architecture.atoms

    def outcomes(self, vector: Vector, fractions: Float[Array, "#batch atom"]) -> Outcomes:
        embedded = jax.nn.relu(
            self.embedding(_cos_pi(fractions[..., None] * np.arange(COSINES, dtype=np.float32)))
        )  # Eq. 4.
        return action_values(
            self.mlp(self._state(vector)[:, None] * embedded).swapaxes(1, 2), self.architecture.dueling
        )

    def widths(self, vector: Vector) -> Float[Array, "batch atom"]:
        """Of the proposed stretches of [0, 1]. They do not train the layers before them."""
        return jax.nn.softmax(PROPOSAL_SCALE * self.proposal(jax.lax.stop_gradient(self._state(vector))))  # type: ignore[misc]

    def __call__(self, vector: Vector) -> Any:
        if self.proposal is None:  # Unlike the paper, acting uses even fractions, so that it is repeatable.
            return greedy(self.outcomes(vector, midpoints(self.architecture.atoms)[None]).mean(2), self.spaces)
        widths = self.widths(vector)
        return greedy((widths[:, None] * self.outcomes(vector, widths.cumsum(1) - widths / 2)).sum(2), self.spaces)

    def _state(self, vector: Vector) -> Vector:
        return vector if self.trunk is None else ACTIVATIONS[self.architecture.activation](self.trunk(vector))


def _cos_pi(x: Array) -> Array:
    """cos(πx), by the series of a sine. XLA's own takes one number at a time on a CPU."""
    angle = math.pi * (jnp.abs(x - 2 * jnp.floor(x / 2) - 1) - 0.5)
    square, total = angle * angle, jnp.ones(())
    for order in range(11, 1, -2):
        total = 1 - square * total * (1 / (order * (order - 1)))
    return angle * total
