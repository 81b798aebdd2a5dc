"""Convolution and pooling over `[batch, height, width, channel]`."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from paceline.networks.mlp import initial_layer


class Convolution(eqx.Module):
    weight: Any  # [row, column, input, output]
    bias: Any
    stride: int = eqx.field(static=True)
    padding: int = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        rng: np.random.Generator,
        gain: float | None,
        stride: int = 1,
        padding: int = 0,
    ) -> None:
        weight, self.bias = initial_layer(rng, (size * size * inputs, outputs), gain)
        self.weight, self.stride, self.padding = weight.reshape(size, size, inputs, outputs), stride, padding

    def __call__(self, x: Array, scale: float = 1.0) -> Array:
        """Convolves `scale * x`."""
        x = jnp.pad(x, ((0, 0), *[(self.padding, self.padding)] * 2, (0, 0))) if self.padding else x
        convolve = _by_products if jax.default_backend() == "cpu" else _by_library
        return convolve(x, self.weight * scale, self.stride) + self.bias


def max_pool(x: Array) -> Array:
    """Of 3×3 pixels, at every second one."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-math.inf)
    x = jnp.maximum(jnp.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return jnp.maximum(jnp.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])


def _by_library(x: Array, weight: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x.astype(jnp.float32), weight, (stride, stride), "VALID", dimension_numbers=layout
    )


def _by_products(x: Array, weight: Array, stride: int) -> Array:
    """As matrix products. In a loop on a CPU, the gradient of XLA's own convolution is over twenty times slower."""
    batch, height, width, channels = x.shape
    size, height, width = len(weight) // stride, height // stride, width // stride
    # Each stride × stride block becomes one deep pixel, which leaves a smaller kernel with a stride of 1.
    x = x[:, : height * stride, : width * stride].reshape(batch, height, stride, width, stride * channels)
    x = x.swapaxes(2, 3).reshape(batch, height, width, -1)
    weight = (
        weight.reshape(size, stride, size, stride * channels, -1).swapaxes(1, 2).reshape(size, size, x.shape[3], -1)
    )
    # Copying costs as much as multiplying, so it is the narrower side that is spread over the kernel's places.
    if weight.shape[2] < weight.shape[3]:
        return _product(_patches(x, size), weight.reshape(-1, weight.shape[3]))
    return _by_shifts(x, weight)


@jax.custom_vjp
def _by_shifts(x: Array, weight: Array) -> Array:
    """Every pixel times the whole kernel, and then the sum of the results, each shifted to its place."""
    size, _, inputs, outputs = weight.shape
    each = _product(x, weight.transpose(2, 0, 1, 3).reshape(inputs, -1)).reshape(*x.shape[:3], size, size, outputs)
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    shifted = [each[:, i : i + height, j : j + width, i, j] for i in range(size) for j in range(size)]
    return functools.reduce(jnp.add, shifted)


def _gradients(given: tuple[Array, Array], slope: Array) -> tuple[Array | None, Array]:
    """Both come from the same patches of the output's gradient, with the kernel turned round."""
    (x, weight), margin = given, [(len(given[1]) - 1,) * 2] * 2
    size, _, inputs, outputs = weight.shape
    # The barriers make XLA lay these out once, in the form that its products are quick with.
    patches = _patches(jax.lax.optimization_barrier(jnp.pad(slope, ((0, 0), *margin, (0, 0)))), size)
    turned = jax.lax.optimization_barrier(weight[::-1, ::-1].swapaxes(2, 3).reshape(-1, inputs))
    by_weight = x.reshape(-1, inputs).astype(jnp.float32).T @ patches.reshape(-1, len(turned))
    by_weight = by_weight.reshape(inputs, size, size, outputs).transpose(1, 2, 0, 3)[::-1, ::-1]
    return None if x.dtype == np.uint8 else _product(patches, turned), by_weight


_by_shifts.defvjp(lambda x, weight: (_by_shifts(x, weight), (x, weight)), _gradients)


def _patches(x: Array, size: int) -> Array:
    across = jnp.concatenate([x[:, :, j : j + x.shape[2] - size + 1] for j in range(size)], -1)
    return jnp.concatenate([across[:, i : i + x.shape[1] - size + 1] for i in range(size)], -1)


def _product(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, len(matrix)).astype(jnp.float32) @ matrix).reshape(*x.shape[:3], -1)
