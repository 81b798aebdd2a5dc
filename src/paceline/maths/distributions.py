"""Distributions over unit actions. The first axis is the batch, and each row has one log-probability.

Samples are made from uniform `noise` of shape `[batch, noise_size]`, so that it can be drawn in bulk.
"""

import functools
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from paceline.data.layout import Tree
from paceline.data.masks import HOW_TO_IGNORE
from paceline.errors import PacelineError, name_of
from paceline.maths.masks import where_lanes

PerRow = Float[Array, " batch"]
Noise = Float[Array, "batch noise"]


class Distribution(Protocol):
    """What acting needs. Policy gradients also use `log_prob` and `entropy`, and masks `masked(allowed)`."""

    @property
    def noise_size(self) -> int: ...

    def sample(self, noise: Noise) -> Tree: ...

    def mode(self) -> Tree: ...

    def log_prob_taken(self, action: Tree) -> PerRow:
        """Of the action as the environment gets it, which is after clipping."""
        ...


class Categorical(NamedTuple):
    """Independent choices along the last axis. A logit of minus infinity is never chosen."""

    logits: Float[Array, "batch ... choice"]

    @property
    def noise_size(self) -> int:
        return row_size(self.logits)

    def sample(self, noise: Noise) -> Array:
        return _argmax(self.logits - jnp.log(-jnp.log(noise.reshape(self.logits.shape))))  # The Gumbel-max trick.

    def mode(self) -> Array:
        return _argmax(self.logits)

    def log_prob(self, action: Array) -> PerRow:
        return row_sum(pick(self._log_probs(), action))

    def log_prob_taken(self, action: Array) -> PerRow:
        return self.log_prob(action)

    def entropy(self) -> PerRow:
        log_probs = self._log_probs()
        return -row_sum(jnp.exp(log_probs) * jnp.where(jnp.isneginf(self.logits), 0, log_probs))

    def masked(self, allowed: Array) -> "Categorical":
        return Categorical(jnp.where(allowed, self.logits, -jnp.inf))

    def _log_probs(self) -> Array:
        shifted = self.logits - jax.lax.stop_gradient(_fold(jnp.maximum, self.logits))[..., None]
        return shifted - jnp.log(_fold(jnp.add, jnp.exp(shifted)))[..., None]


class Greedy(NamedTuple):
    """Always the action of highest value."""

    values: Float[Array, "batch choice"]

    @property
    def noise_size(self) -> int:
        return 0

    def sample(self, noise: Noise) -> Array:
        return self.mode()

    def mode(self) -> Array:
        return _argmax(self.values)

    def log_prob_taken(self, action: Array) -> PerRow:
        return jnp.where(action == self.mode(), np.float32(0), -np.inf)

    def masked(self, allowed: Array) -> "Greedy":
        return Greedy(jnp.where(allowed, self.values, -jnp.inf))

    def value_of(self, action: Array) -> PerRow:
        return pick(self.values, action)

    def softened(self, temperature: Any) -> Categorical:
        return Categorical(self.values / temperature)


class Branch(NamedTuple):
    """Each entry takes its choice of highest value, or with a `temperature` draws one by value.

    If it is `binned`, choices stand for even values from -1 to 1.
    """

    values: Float[Array, "batch ... choice"]
    binned: bool
    temperature: Any = None

    @property
    def noise_size(self) -> int:
        return self._chooser().noise_size

    def sample(self, noise: Noise) -> Array:
        return self._action(self._chooser().sample(noise))

    def mode(self) -> Array:
        return self._action(_argmax(self.values))

    def log_prob_taken(self, action: Array) -> PerRow:
        return row_sum(self._chooser().log_prob_taken(self._choice(action)))

    def masked(self, allowed: Array) -> "Branch":
        return self._replace(values=jnp.where(allowed, self.values, -jnp.inf))

    def softened(self, temperature: Any) -> "Branch":
        return self._replace(temperature=temperature)

    def values_of(self, action: Array) -> Array:
        return pick(self.values, self._choice(action))

    def _chooser(self) -> Greedy | Categorical:
        return Greedy(self.values) if self.temperature is None else Greedy(self.values).softened(self.temperature)

    def _action(self, choice: Array) -> Array:
        return 2 * choice.astype(jnp.float32) / (self.values.shape[-1] - 1) - 1 if self.binned else choice

    def _choice(self, action: Array) -> Array:
        return jnp.round((action + 1) / 2 * (self.values.shape[-1] - 1)).astype(jnp.int32) if self.binned else action


class Certain(NamedTuple):
    """An action that noise of another kind has chosen already, so that its chance is not known."""

    action: Tree

    @property
    def noise_size(self) -> int:
        return 0

    def sample(self, noise: Noise) -> Tree:
        return self.action

    def mode(self) -> Tree:
        return self.action

    def log_prob_taken(self, action: Tree) -> PerRow:
        return jnp.full(len(jax.tree.leaves(action)[0]), jnp.nan, jnp.float32)


class Joint(NamedTuple):
    """Independent distributions for the leaves of a Dict or Tuple space, nested in the same way."""

    parts: Tree

    @property
    def noise_size(self) -> int:
        return sum(jax.tree.leaves(self._each(lambda part: part.noise_size)))

    def sample(self, noise: Noise) -> Tree:
        pieces = iter(self._split(noise))
        return self._each(lambda part: part.sample(next(pieces)))

    def sample_with_log_prob(self, noise: Noise) -> tuple[Tree, PerRow]:
        parts, structure = jax.tree.flatten(self.parts, is_leaf=_is_distribution)
        actions, log_probs = zip(
            *(part.sample_with_log_prob(piece) for part, piece in zip(parts, self._split(noise), strict=True)),
            strict=True,
        )
        return jax.tree.unflatten(structure, actions), functools.reduce(jnp.add, log_probs)

    def mode(self) -> Tree:
        return self._each(lambda part: part.mode())

    def masked(self, allowed: Tree) -> "Joint":
        return Joint(self._each(restrict, allowed))

    def softened(self, temperature: Any) -> "Joint":
        return Joint(self._each(lambda part: part.softened(temperature)))

    def log_prob(self, action: Tree) -> PerRow:
        return self._sum(lambda part, value: part.log_prob(value), action)

    def log_prob_taken(self, action: Tree) -> PerRow:
        return self._sum(lambda part, value: part.log_prob_taken(value), action)

    def entropy(self) -> PerRow:
        return self._sum(lambda part: part.entropy())

    def _split(self, noise: Noise) -> list[Noise]:
        sizes = jax.tree.leaves(self._each(lambda part: part.noise_size))
        return jnp.split(noise, np.cumsum(sizes)[:-1], axis=1)

    def _each(self, function: Any, *trees: Tree) -> Tree:
        return jax.tree.map(function, self.parts, *trees, is_leaf=_is_distribution)

    def _sum(self, function: Any, *trees: Tree) -> PerRow:
        return jax.tree.reduce(jnp.add, self._each(function, *trees))


class Mixture(NamedTuple):
    """Follows `other` with chance `epsilon`, and otherwise `usual`."""

    usual: Distribution
    other: Distribution
    epsilon: Float[Array, ""]

    @property
    def noise_size(self) -> int:
        return 1 + max(self.usual.noise_size, self.other.noise_size)

    def sample(self, noise: Noise) -> Tree:
        usual, other = (part.sample(noise[:, 1 : 1 + part.noise_size]) for part in (self.usual, self.other))
        return where_lanes(noise[:, 0] < self.epsilon, other, usual)

    def mode(self) -> Tree:
        return self.usual.mode()

    def log_prob_taken(self, action: Tree) -> PerRow:
        return jnp.logaddexp(
            jnp.log1p(-self.epsilon) + self.usual.log_prob_taken(action),
            jnp.log(self.epsilon) + self.other.log_prob_taken(action),
        )


def restrict(distribution: Any, allowed: Tree) -> Any:
    """With only the `allowed` choices left."""
    if allowed is None:
        return distribution
    if not hasattr(distribution, "masked"):
        raise PacelineError(
            f"The environment gives action masks, so {name_of(distribution)} needs a method masked(allowed). "
            f"{HOW_TO_IGNORE}."
        )
    return distribution.masked(allowed)


def pick(values: Array, index: Array) -> Array:
    """`values[..., index]` for each row. Unlike a gather, its gradient needs no scatter, which is slow on CPU."""
    return _fold(jnp.add, jnp.where(index[..., None] == jnp.arange(values.shape[-1]), values, 0))


def _is_distribution(node: Any) -> bool:
    return hasattr(node, "sample")


def _argmax(values: Array) -> Array:
    return jax.lax.argmax(values, values.ndim - 1, jnp.int32)


def row_size(values: Array) -> int:
    return math.prod(values.shape[1:])


def row_sum(values: Array) -> PerRow:
    return _fold(jnp.add, values.reshape(len(values), -1))


def _fold(combine: Any, values: Array) -> Array:
    """Reduces the last axis. XLA's own reduction of a short one is many times slower on CPU than writing it out."""
    if values.shape[-1] > 8:
        return values.sum(-1) if combine is jnp.add else values.max(-1)
    return functools.reduce(combine, jnp.unstack(values, axis=-1))
