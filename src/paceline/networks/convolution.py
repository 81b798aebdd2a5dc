"""Convolution and pooling over `[batch, height, width, channel]`."""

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
        convolve = _by_patches if jax.default_backend() == "cpu" else _by_library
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


def _by_patches(x: Array, weight: Array, stride: int) -> Array:
    """One matrix product. In a loop on a CPU, the gradient of XLA's own convolution is twenty times slower."""
    batch, height, width, channels = x.shape
    size, height, width = len(weight) // stride, height // stride, width // stride
    # Each stride × stride block becomes one deep pixel, which leaves a smaller kernel with a stride of 1.
    x = x[:, : height * stride, : width * stride].reshape(batch, height, stride, width, stride * channels)
    x = x.swapaxes(2, 3).reshape(batch, height, width, -1)
    weight = weight.reshape(size, stride, size, stride * channels, -1).swapaxes(1, 2).reshape(-1, weight.shape[-1])
    height, width = height - size + 1, width - size + 1
    patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i in range(size) for j in range(size)], -1)
    return (patches.reshape(-1, len(weight)).astype(jnp.float32) @ weight).reshape(batch, height, width, -1)
