"""Heads that give the values of actions."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Array, Float

from paceline.data.actions import Actions, Choice
from paceline.data.layout import Tree, branch
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError
from paceline.maths import Greedy
from paceline.maths.distributions import Branch, Noise, PerRow
from paceline.networks.mlp import MLP

Vector = Float[Array, "batch feature"]

MOST_COMBINATIONS = 4_096


class QNetwork(eqx.Module):
    """For whole-number actions: the value of each. An action of several entries has one for each combination."""

    mlp: MLP
    architecture: Any = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> None:
        self.mlp = architecture.mlp(inputs, combinations(spaces) + (architecture.head == "dueling"), rng)
        self.architecture, self.spaces = architecture, spaces

    def __call__(self, vector: Vector) -> "Greedy | Combined":
        return greedy(action_values(self.mlp(vector), self.architecture.head == "dueling"), self.spaces)


def action_values(outputs: Array, dueling: bool) -> Array:
    """With `dueling`, axis 1 is a value and then advantages (Wang et al., 2016, eq. 9), for each of any atoms.

    Unlike the paper, the two streams share every hidden layer.
    """
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.mean(1, keepdims=True) if dueling else outputs


class Combined(NamedTuple):
    """The combination of highest value, or with a `temperature` one drawn by value. The last entry varies fastest."""

    values: Float[Array, "batch combination"]
    actions: Actions
    temperature: Any = None

    @property
    def noise_size(self) -> int:
        return self._branch.noise_size

    def sample(self, noise: Noise) -> Tree:
        return self._action(self._branch.sample(noise))

    def mode(self) -> Tree:
        return self._action(self._branch.mode())

    def softened(self, temperature: Any) -> "Combined":
        return self._replace(temperature=temperature)

    @property
    def _branch(self) -> Branch:
        return Branch(self.values, False, self.temperature)

    def _action(self, index: Array) -> Tree:
        entries = iter(jnp.asarray(self._table())[index].T)
        parts = {
            path: jnp.stack([next(entries) for _ in part.counts.flat], 1).reshape(-1, *part.shape)  # type: ignore[union-attr]
            for path, part in self.actions.parts.items()
        }
        return self.actions.nest(parts.__getitem__)

    def log_prob_taken(self, action: Tree) -> PerRow:
        return self._branch.log_prob_taken(index_of(self.actions, action))

    def value_of(self, action: Tree) -> PerRow:
        return self._branch.values_of(index_of(self.actions, action))

    def masked(self, allowed: Tree) -> "Combined":
        parts = [branch(allowed, path) for path in self.actions.parts]
        entries = [
            entry for part in parts for entry in jnp.unstack(part.reshape(len(part), -1, part.shape[-1]), axis=1)
        ]
        each = jnp.stack([entry[:, column] for entry, column in zip(entries, self._table().T, strict=True)])
        return self._replace(values=Greedy(self.values).masked(each.all(0)).values)

    def _table(self) -> np.ndarray:
        return np.array(list(itertools.product(*map(range, _counts(self.actions)))), np.int32)


class Critics(eqx.Module):
    """Independent estimates of the value of an action."""

    members: list[MLP]
    spaces: Spaces = eqx.field(static=True)

    def __init__(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator, count: int) -> None:
        self.members = [architecture.mlp(inputs + spaces.actions.width, 1, rng) for _ in range(count)]
        self.spaces = spaces

    def __call__(self, vector: Vector, action: Tree, count: int | None = None) -> Float[Array, "critic batch"]:
        """Of the first `count`, or of all."""
        inputs = jnp.concatenate([vector, encoded(self.spaces.actions, action)], axis=1)
        return jnp.stack([member(inputs)[:, 0] for member in self.members[:count]])


def combinations(spaces: Spaces) -> int:
    if (count := math.prod(_counts(spaces.actions))) > MOST_COMBINATIONS and not isinstance(spaces.action, Discrete):
        raise PacelineError(
            f"The actions {spaces.action} have over {MOST_COMBINATIONS:,} combinations. Use BDQ or PPO."
        )
    return count


def greedy(values: Float[Array, "batch combination"], spaces: Spaces) -> Greedy | Combined:
    return Greedy(values) if isinstance(spaces.action, Discrete) else Combined(values, spaces.actions)


def index_of(actions: Actions, action: Tree) -> Array:
    """Among the combinations."""
    return jnp.ravel_multi_index(tuple(side_by_side(action).T), tuple(_counts(actions)), mode="clip")


def encoded(actions: Actions, action: Tree) -> Float[Array, "batch width"]:
    """Unit actions as vectors, with each choice one-hot."""
    if not actions.has_choices:
        return side_by_side(action)
    pieces = []
    for path, part in actions.parts.items():
        values = branch(action, path)
        pieces.append((part.one_hot(values) if isinstance(part, Choice) else side_by_side(values)).astype(jnp.float32))
    return jnp.concatenate(pieces, axis=1)


def side_by_side(tree: Tree) -> Array:
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)], axis=1)


def _counts(actions: Actions) -> list[int]:
    return [int(count) for part in actions.parts.values() for count in part.counts.flat]  # type: ignore[union-attr]
