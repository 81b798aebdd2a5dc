"""Distributions over continuous unit actions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, erfc, erfinv, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from paceline.maths.distributions import Noise, PerRow, row_size, row_sum
from paceline.maths.random import noise as uniform_noise

_GAMMA_TRIES = 6  # Each is accepted 19 times in 20 or more, so all fail less often than float32 can show.


class Gaussian(NamedTuple):
    """Independent normals. Samples may pass `low` and `high`, to which the environment's actions are clipped."""

    mean: Float[Array, "batch ..."]
    log_std: Any
    low: Any = -np.inf
    high: Any = np.inf

    @property
    def noise_size(self) -> int:
        return row_size(self.mean)

    def sample(self, noise: Noise) -> Array:
        return self.mean + jnp.exp(self.log_std) * _normal(noise, self.mean)

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> PerRow:
        return row_sum(_normal_log_density(self._standard(action), self.log_std))

    def log_prob_taken(self, action: Array) -> PerRow:
        # Clipping puts a whole tail's mass on each bound.
        below, above = action <= self.low, action >= self.high
        z = self._standard(jnp.clip(action, self.low, self.high))
        tail = jnp.where(self.low == self.high, 0, _log_tail(jnp.where(below, -z, z)))
        return row_sum(jnp.where(below | above, tail, _normal_log_density(z, self.log_std)))

    def entropy(self) -> PerRow:
        return row_sum(jnp.broadcast_to(self.log_std + 0.5 * math.log(2 * math.pi * math.e), self.mean.shape))

    def _standard(self, action: Array) -> Array:
        return (action - self.mean) * jnp.exp(-self.log_std)


class SquashedGaussian(NamedTuple):
    """The tanh of independent normals (Haarnoja et al., 2018, appendix C)."""

    mean: Float[Array, "batch ..."]
    log_std: Float[Array, "batch ..."]

    @property
    def noise_size(self) -> int:
        return row_size(self.mean)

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
        return row_sum(_normal_log_density(z, self.log_std) - log_slope)


class Beta(NamedTuple):
    """Independent Betas stretched over [-1, 1], with both shapes at least 1 (Chou et al., 2017)."""

    alpha: Float[Array, "batch ..."]
    beta: Float[Array, "batch ..."]

    @property
    def noise_size(self) -> int:
        return 4 * _GAMMA_TRIES * row_size(self.alpha)

    def sample(self, noise: Noise) -> Array:
        first, second = (_gamma(shape, half) for shape, half in zip(self, jnp.split(noise, 2, axis=1), strict=True))
        return (first - second) / (first + second)

    def mode(self) -> Array:
        return (self.alpha - self.beta) / jnp.maximum(self.alpha + self.beta - 2, 1e-6)

    def log_prob(self, action: Array) -> PerRow:
        action = jnp.clip(action, -1 + 1e-6, 1 - 1e-6)  # Finite for an action on a bound.
        kernel = (self.alpha - 1) * jnp.log((1 + action) / 2) + (self.beta - 1) * jnp.log((1 - action) / 2)
        return row_sum(kernel - self._log_normalizer())

    def log_prob_taken(self, action: Array) -> PerRow:
        return self.log_prob(action)

    def entropy(self) -> PerRow:
        total = digamma(self.alpha + self.beta)
        return row_sum(self._log_normalizer() + sum((shape - 1) * (total - digamma(shape)) for shape in self))

    def _log_normalizer(self) -> Array:
        return gammaln(self.alpha) + gammaln(self.beta) - gammaln(self.alpha + self.beta) + math.log(2)


class Uniform(NamedTuple):
    """Even over [-1, 1] in each dimension."""

    centre: Float[Array, "batch ..."]

    @property
    def noise_size(self) -> int:
        return row_size(self.centre)

    def sample(self, noise: Noise) -> Array:
        return 2 * noise.reshape(self.centre.shape) - 1

    def mode(self) -> Array:
        return self.centre

    def log_prob_taken(self, action: Array) -> PerRow:
        return jnp.full(len(action), -self.noise_size * math.log(2), jnp.float32)


def dirichlet(key: PRNGKeyArray, shapes: Float[Array, "row ... outcome"]) -> Array:
    """Chances along the last axis. A gamma of any shape is one of that shape plus 1, times a power of a uniform."""
    draws = uniform_noise(key, (len(shapes), 2 * _GAMMA_TRIES + 1, *shapes.shape[1:]))
    return jax.nn.softmax(jnp.log(_gamma(shapes + 1, draws[:, 1:])) + jnp.log(draws[:, 0]) / shapes)


def _gamma(shape: Array, noise: Noise) -> Array:
    """The first accepted of a few tries by Marsaglia and Tsang's method (2000)."""
    tries = noise.reshape(len(shape), 2, _GAMMA_TRIES, *shape.shape[1:])
    z, size = _normal(tries[:, 0], tries[:, 0]), shape[:, None] - 1 / 3
    cube = jnp.maximum(1 + z / jnp.sqrt(9 * size), 1e-6) ** 3
    accepted = jnp.log(tries[:, 1]) < z**2 / 2 + size * (1 - cube + jnp.log(cube))
    return jnp.take_along_axis(size * cube, accepted.argmax(1, keepdims=True), 1)[:, 0]


def _normal(noise: Noise, like: Array) -> Array:
    return math.sqrt(2) * erfinv(2 * noise.reshape(like.shape) - 1)


def _normal_log_density(z: Array, log_std: Array) -> Array:
    return -0.5 * z**2 - log_std - 0.5 * math.log(2 * math.pi)


def _log_tail(z: Array) -> Array:
    """log P(Z > z). Far out, where erfc underflows, the leading terms of its series take over."""
    near, far = jnp.minimum(z, 12), jnp.maximum(z, 12)  # So that the branch not taken has a finite gradient.
    series = _normal_log_density(far, jnp.log(far)) - 1 / far**2
    return jnp.where(z > 12, series, jnp.log(0.5 * erfc(near / math.sqrt(2))))
