"""Distributions over unit actions. The first axis is the batch, and each row has one log-probability.

Samples are made from uniform `noise` of shape `[batch, noise_size]`, so that it can be drawn in bulk.
"""

import functools
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc, erfinv
from jaxtyping import Array, Float

from paceline.data.layout import Tree

PerRow = Float[Array, " batch"]
Noise = Float[Array, "batch noise"]


class Distribution(Protocol):
    """What acting needs. Policy gradients also use `log_prob` and `entropy`."""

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
        return _row_size(self.logits)

    def sample(self, noise: Noise) -> Array:
        return _argmax(self.logits - jnp.log(-jnp.log(noise.reshape(self.logits.shape))))  # The Gumbel-max trick.

    def mode(self) -> Array:
        return _argmax(self.logits)

    def log_prob(self, action: Array) -> PerRow:
        return _row_sum(pick(self._log_probs(), action))

    def log_prob_taken(self, action: Array) -> PerRow:
        return self.log_prob(action)

    def entropy(self) -> PerRow:
        log_probs = self._log_probs()
        return -_row_sum(jnp.exp(log_probs) * jnp.where(jnp.isneginf(self.logits), 0, log_probs))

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


class Gaussian(NamedTuple):
    """Independent normals. Samples may pass `low` and `high`, to which the environment's actions are clipped."""

    mean: Float[Array, "batch ..."]
    log_std: Any
    low: Any = -np.inf
    high: Any = np.inf

    @property
    def noise_size(self) -> int:
        return _row_size(self.mean)

    def sample(self, noise: Noise) -> Array:
        return self.mean + jnp.exp(self.log_std) * _normal(noise, self.mean)

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> PerRow:
        return _row_sum(_normal_log_density(self._standard(action), self.log_std))

    def log_prob_taken(self, action: Array) -> PerRow:
        # Clipping puts a whole tail's mass on each bound.
        below, above = action <= self.low, action >= self.high
        z = self._standard(jnp.clip(action, self.low, self.high))
        tail = jnp.where(self.low == self.high, 0, _log_tail(jnp.where(below, -z, z)))
        return _row_sum(jnp.where(below | above, tail, _normal_log_density(z, self.log_std)))

    def entropy(self) -> PerRow:
        return _row_sum(jnp.broadcast_to(self.log_std + 0.5 * math.log(2 * math.pi * math.e), self.mean.shape))

    def _standard(self, action: Array) -> Array:
        return (action - self.mean) * jnp.exp(-self.log_std)


class SquashedGaussian(NamedTuple):
    """The tanh of independent normals (Haarnoja et al., 2018, appendix C)."""

    mean: Float[Array, "batch ..."]
    log_std: Float[Array, "batch ..."]

    @property
    def noise_size(self) -> int:
        return _row_size(self.mean)

    def sample(self, noise: Noise) -> Array:
        return self.sample_with_log_prob(noise)[0]

    def sample_with_log_prob(self, noise: Noise) -> tuple[Array, PerRow]:
        z = _normal(noise, self.mean)
        unsquashed = self.mean + jnp.exp(self.log_std) * z
        return jnp.tanh(unsquashed), self._log_density(z, unsquashed)

    def mode(self) -> Array:
        return jnp.tanh(self.mean)

    def log_prob(self, action: Array) -> PerRow:
        unsquashed = jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6))  # Finite for an action on a bound.
        return self._log_density((unsquashed - self.mean) * jnp.exp(-self.log_std), unsquashed)

    def log_prob_taken(self, action: Array) -> PerRow:
        return self.log_prob(action)

    def _log_density(self, z: Array, unsquashed: Array) -> PerRow:
        # log(1 - tanh(u)²), in a form that does not round to log(0) for large u.
        size = jnp.abs(unsquashed)
        log_slope = 2 * (math.log(2) - size - jnp.log(1 + jnp.exp(-2 * size)))
        return _row_sum(_normal_log_density(z, self.log_std) - log_slope)


class Uniform(NamedTuple):
    """Even over [-1, 1] in each dimension."""

    centre: Float[Array, "batch ..."]

    @property
    def noise_size(self) -> int:
        return _row_size(self.centre)

    def sample(self, noise: Noise) -> Array:
        return 2 * noise.reshape(self.centre.shape) - 1

    def mode(self) -> Array:
        return self.centre

    def log_prob_taken(self, action: Array) -> PerRow:
        return jnp.full(len(action), -self.noise_size * math.log(2), jnp.float32)


class Joint(NamedTuple):
    """Independent distributions for the leaves of a Dict or Tuple space, nested in the same way."""

    parts: Tree

    @property
    def noise_size(self) -> int:
        return sum(jax.tree.leaves(self._each(lambda part: part.noise_size)))

    def sample(self, noise: Noise) -> Tree:
        sizes = jax.tree.leaves(self._each(lambda part: part.noise_size))
        pieces = iter(jnp.split(noise, np.cumsum(sizes)[:-1], axis=1))
        return self._each(lambda part: part.sample(next(pieces)))

    def mode(self) -> Tree:
        return self._each(lambda part: part.mode())

    def log_prob(self, action: Tree) -> PerRow:
        return self._sum(lambda part, value: part.log_prob(value), action)

    def log_prob_taken(self, action: Tree) -> PerRow:
        return self._sum(lambda part, value: part.log_prob_taken(value), action)

    def entropy(self) -> PerRow:
        return self._sum(lambda part: part.entropy())

    def _each(self, function: Any, *trees: Tree) -> Tree:
        return jax.tree.map(function, self.parts, *trees, is_leaf=lambda node: hasattr(node, "sample"))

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
        swap = noise[:, 0] < self.epsilon
        return jax.tree.map(lambda a, b: jnp.where(swap.reshape(-1, *[1] * (a.ndim - 1)), b, a), usual, other)

    def mode(self) -> Tree:
        return self.usual.mode()

    def log_prob_taken(self, action: Tree) -> PerRow:
        return jnp.logaddexp(
            jnp.log1p(-self.epsilon) + self.usual.log_prob_taken(action),
            jnp.log(self.epsilon) + self.other.log_prob_taken(action),
        )


def pick(values: Array, index: Array) -> Array:
    """`values[..., index]` for each row. Unlike a gather, its gradient needs no scatter, which is slow on CPU."""
    return _fold(jnp.add, jnp.where(index[..., None] == jnp.arange(values.shape[-1]), values, 0))


def _argmax(values: Array) -> Array:
    return jax.lax.argmax(values, values.ndim - 1, jnp.int32)


def _row_size(values: Array) -> int:
    return math.prod(values.shape[1:])


def _row_sum(values: Array) -> PerRow:
    return _fold(jnp.add, values.reshape(len(values), -1))


def _fold(combine: Any, values: Array) -> Array:
    """Reduces the last axis. XLA's own reduction of a short one is many times slower on CPU than writing it out."""
    if values.shape[-1] > 8:
        return values.sum(-1) if combine is jnp.add else values.max(-1)
    return functools.reduce(combine, jnp.unstack(values, axis=-1))


def _normal(noise: Noise, like: Array) -> Array:
    return math.sqrt(2) * erfinv(2 * noise.reshape(like.shape) - 1)


def _normal_log_density(z: Array, log_std: Array) -> Array:
    return -0.5 * z**2 - log_std - 0.5 * math.log(2 * math.pi)


def _log_tail(z: Array) -> Array:
    """log P(Z > z). Far out, where erfc underflows, the leading terms of its series take over."""
    far = _normal_log_density(z, jnp.log(z)) - 1 / z**2
    return jnp.where(z > 12, far, jnp.log(0.5 * erfc(z / math.sqrt(2))))
