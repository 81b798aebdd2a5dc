"""Variants of the MLP: with noisy weights, with layer or batch normalisation, and many side by side."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from paceline.maths.compiling import computed_once
from paceline.networks.mlp import ACTIVATIONS, MLP, Activation


class NoisyMLP(eqx.Module):
    """Fortunato et al., 2018, eqs. 9 to 11. With no `noise` it is its mean."""

    mean: MLP
    weight_spreads: list[Any]
    bias_spreads: list[Any]
    noise: Any  # Normal draws: for each row, or one for all.
    sizes: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, mean: MLP, sigma: float) -> None:
        self.mean, self.noise, self.sizes = mean, None, (len(mean.weights[0]), *map(len, mean.biases))
        self.weight_spreads = [np.full_like(weight, sigma / math.sqrt(len(weight))) for weight in mean.weights]
        self.bias_spreads = [spread[0].copy() for spread in self.weight_spreads]

    @property
    def noise_size(self) -> int:
        return sum(map(sum, pairwise(self.sizes)))

    def __call__(self, x: Float[Array, "batch ... inputs"]) -> Float[Array, "batch ... outputs"]:
        if self.noise is None:
            return self.mean(x)
        noise = (jnp.sign(self.noise) * jnp.sqrt(jnp.abs(self.noise))).reshape(len(self.noise), *[1] * (x.ndim - 2), -1)
        pieces = iter(jnp.split(computed_once(noise), np.cumsum(list(pairwise(self.sizes)))[:-1], axis=-1))
        layers = zip(self.mean.weights, self.mean.biases, self.weight_spreads, self.bias_spreads, strict=True)
        for depth, (weight, bias, spread, bias_spread) in enumerate(layers):
            x, into, out = ACTIVATIONS[self.mean.activation](x) if depth else x, next(pieces), next(pieces)
            if len(noise) == 1:
                x = x @ (weight + spread * jnp.outer(into, out)) + bias + bias_spread * out
            else:
                x = x @ weight + bias + ((x * into) @ spread + bias_spread) * out
        return x


class NormedMLP(eqx.Module):
    """With layer normalisation before each activation (Ba et al., 2016)."""

    layers: MLP
    gains: list[Any]
    shifts: list[Any]

    def __init__(self, layers: MLP) -> None:
        self.layers = layers
        self.gains, self.shifts = (
            [fill(bias) for bias in layers.biases[:-1]] for fill in (np.ones_like, np.zeros_like)
        )

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for weight, bias, gain, shift in zip(
            self.layers.weights, self.layers.biases, self.gains, self.shifts, strict=False
        ):
            x = ACTIVATIONS[self.layers.activation](gain * jax.nn.standardize(x @ weight + bias) + shift)
        return x @ self.layers.weights[-1] + self.layers.biases[-1]


class Stacked(eqx.Module):
    """Many networks of one shape, with each layer's weights in one array."""

    members: Any

    def __init__(self, members: list[Any]) -> None:
        self.members = jax.tree.map(lambda *arrays: np.stack(arrays), *members)

    def __call__(self, x: Float[Array, "batch inputs"], chosen: Any = None) -> Float[Array, "member batch outputs"]:
        members = (
            self.members if chosen is None else jax.tree.map(lambda stack: jnp.asarray(stack)[chosen], self.members)
        )
        return jax.vmap(lambda member: member(x))(members)


class Statistics(NamedTuple):
    mean: Any
    variance: Any


class RenormedMLP(eqx.Module):
    """With batch renormalisation before each layer (Ioffe, 2017, algorithm 1). Running statistics are kept outside."""

    layers: MLP
    gains: list[Any]
    shifts: list[Any]

    def __init__(self, sizes: tuple[int, ...], activation: Activation, rng: np.random.Generator) -> None:
        self.layers = MLP(sizes, activation, rng)
        self.gains, self.shifts = ([np.full(size, fill, np.float32) for size in sizes[:-1]] for fill in (1, 0))

    def first_statistics(self) -> list[Statistics]:
        return [Statistics(np.zeros(len(gain), np.float32), np.ones(len(gain), np.float32)) for gain in self.gains]

    def __call__(
        self, x: Array, running: list[Statistics], real: Bool[Array, " batch"] | None = None, settled: Any = True
    ) -> tuple[Array, list[Statistics]]:
        """With `real` it normalises by those rows, corrected once it is `settled`, and gives their statistics."""
        seen = []
        layers = zip(self.layers.weights, self.layers.biases, self.gains, self.shifts, running, strict=True)
        for depth, (weight, bias, gain, shift, usual) in enumerate(layers):
            x, own = ACTIVATIONS[self.layers.activation](x) if depth else x, usual
            if real is not None:
                shares = real / real.sum()
                own = Statistics(mean := shares @ x, shares @ (x - mean) ** 2)
            deviation, usual_deviation = (jnp.sqrt(each.variance + 1e-3) for each in (own, usual))
            r = jnp.where(settled, jnp.clip(deviation / usual_deviation, 1 / 3, 3), 1)
            d = jnp.where(settled, jnp.clip((own.mean - usual.mean) / usual_deviation, -5, 5), 0)
            r, d = jax.lax.stop_gradient((r, d))
            x = ((x - own.mean) * (gain * r / deviation) + gain * d + shift) @ weight + bias
            seen.append(own)
        return x, seen
