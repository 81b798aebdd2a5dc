"""Losses between distributions of returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def midpoints(count: int) -> Any:
    """Of that many equal stretches of [0, 1]."""
    return (np.arange(count, dtype=np.float32) + 0.5) / count


def project(
    returns: Float[Array, "row atom"], chances: Float[Array, "row atom"], support: Any
) -> Float[Array, "row atom"]:
    """Shares each return's chance between its neighbours in an even `support` (Bellemare et al., 2017, eq. 7)."""
    places = (jnp.clip(returns, support[0], support[-1]) - support[0]) / (support[1] - support[0])
    nearness = jnp.maximum(1 - jnp.abs(places[:, :, None] - np.arange(len(support), dtype=np.float32)), 0)
    return (chances[:, :, None] * nearness).sum(1)


def quantile_loss(
    quantiles: Float[Array, "*rows atom"], fractions: Any, targets: Float[Array, "*rows sample"]
) -> Float[Array, "*rows"]:
    """Huber's, with κ = 1: summed over the quantiles and averaged over the targets (Dabney et al., 2018, eq. 10).

    Only `quantiles` get a gradient, which is found in the same pass over the pairs as the loss is.
    """
    fixed, fractions, targets = jax.lax.stop_gradient((quantiles, fractions, targets))

    def add(totals: tuple[Array, Array], target: Array) -> tuple[tuple[Array, Array], None]:
        error = target[..., None] - fixed
        slope = jnp.clip(error, -1, 1)
        pull = jnp.where(error < 0, 1 - fractions, fractions) * slope
        return (totals[0] + pull * (error - slope / 2), totals[1] + pull), None

    zeros, count = jnp.zeros_like(fixed), targets.shape[-1]
    (losses, pulls), _ = jax.lax.scan(add, (zeros, zeros), jnp.moveaxis(targets, -1, 0), unroll=8)
    return (losses - pulls * (quantiles - fixed)).sum(-1) / count


def lowest(values: Float[Array, "atom row"], count: int) -> Float[Array, "count row"]:
    """In no order. Each pass of a bubble sort carries off the highest, which is far quicker than XLA's whole sort."""

    def bubble(highest: Array, value: Array) -> tuple[Array, Array]:
        return jnp.maximum(highest, value), jnp.minimum(highest, value)

    if len(values) - count > 16:
        return jnp.sort(values, axis=0)[:count]
    while len(values) > count:
        values = jax.lax.scan(bubble, values[0], values[1:])[1]
    return values
