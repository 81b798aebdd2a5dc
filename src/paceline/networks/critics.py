"""The critics of SAC's relatives."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.networks.layers import RenormedMLP, Stacked
from paceline.networks.values import Vector, side_by_side


class ChoiceCritics(eqx.Module):
    """Two estimates of the value of every choice."""

    members: list[Any]

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> None:
        self.members = [architecture.mlp(inputs, spaces.actions.width, rng) for _ in range(2)]

    def __call__(self, vector: Vector) -> Float[Array, "critic batch choice"]:
        return jnp.stack([member(vector) for member in self.members])


class Ensemble(eqx.Module):
    """Many critics, of which a few can be chosen in compiled code."""

    stacked: Stacked

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator, count: int) -> None:
        self.stacked = Stacked([architecture.mlp(inputs + spaces.actions.width, 1, rng) for _ in range(count)])

    def __call__(self, vector: Vector, action: Tree, chosen: Any = None) -> Float[Array, "critic batch"]:
        return self.stacked(side_by_side((vector, action)), chosen)[..., 0]


class QuantileCritics(eqx.Module):
    members: list[Any]

    def __init__(
        self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator, count: int, atoms: int
    ) -> None:
        self.members = [architecture.mlp(inputs + spaces.actions.width, atoms, rng) for _ in range(count)]

    def __call__(self, vector: Vector, action: Tree) -> list[Float[Array, "batch atom"]]:
        return [member(side_by_side((vector, action))) for member in self.members]


class RenormedCritics(eqx.Module):
    members: list[RenormedMLP]

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> None:
        sizes = (inputs + spaces.actions.width, *architecture.hidden, 1)
        self.members = [RenormedMLP(sizes, architecture.activation, rng) for _ in range(2)]

    def first_statistics(self) -> list[Any]:
        return [member.first_statistics() for member in self.members]

    def __call__(self, vector: Vector, action: Tree, running: list[Any], *training: Any) -> tuple[Array, list[Any]]:
        """`[critic, batch]` values and the statistics that were used. `training` is as for `RenormedMLP`."""
        inputs = side_by_side((vector, action))
        results = [member(inputs, own, *training) for member, own in zip(self.members, running, strict=True)]
        return jnp.stack([values[:, 0] for values, _ in results]), [statistics for _, statistics in results]
