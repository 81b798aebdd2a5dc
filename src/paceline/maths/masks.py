"""Reductions that leave out padding."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def masked_mean(values: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, ""]:
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)


def standardize(values: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, "*rows"]:
    """To mean 0 and standard deviation 1 over the valid rows. One row alone has no spread, and is left as it is."""
    centred = values - masked_mean(values, valid)
    return jnp.where(valid.sum() > 1, centred / (jnp.sqrt(masked_mean(centred**2, valid)) + 1e-8), values)
