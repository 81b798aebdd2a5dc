"""Encoders of images."""

import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax.nn import relu
from jaxtyping import Array, Float

from paceline.data.images import height_axis, shorter_side
from paceline.data.layout import Path
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError
from paceline.networks.convolution import Convolution, max_pool
from paceline.networks.mlp import Dense

Encoder = Literal["nature", "impala", "flat"]

SMALLEST_IMAGE = 36  # The Nature encoder's kernels need this many pixels each way.
MOST_AT_ONCE = 256  # Images. As floats, and convolved, they take many times the memory.


class Nature(eqx.Module):
    """Mnih et al., 2015."""

    WIDTH = 512

    layers: list[Convolution]

    def __init__(self, channels: int, rng: np.random.Generator, gain: float | None) -> None:
        shapes = ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
        self.layers = [
            Convolution(inputs, outputs, size, rng, gain, stride) for inputs, outputs, size, stride in shapes
        ]

    def __call__(self, x: Array, scale: float) -> Array:
        first, second, third = self.layers
        return relu(third(relu(second(relu(first(x, scale))))))


class Impala(eqx.Module):
    """The large network of Espeholt et al., 2018, figure 3."""

    WIDTH = 256

    stages: list[list[Convolution]]

    def __init__(self, channels: int, rng: np.random.Generator, gain: float | None) -> None:
        # Always the smaller first weights, or each residual block would double the size of its input.
        self.stages = [
            [Convolution(each, outputs, 3, rng, None, padding=1) for each in (inputs, *[outputs] * 4)]
            for inputs, outputs in ((channels, 16), (16, 32), (32, 32))
        ]

    def __call__(self, x: Array, scale: float) -> Array:
        for entry, *residual in self.stages:
            x, scale = max_pool(entry(x, scale)), 1.0
            for first, second in zip(residual[::2], residual[1::2], strict=True):
                x += second(relu(first(relu(x))))
        return relu(x)


class ImageEncoder(eqx.Module):
    """From a batch of one image of the view, with its channels and stacked frames on any axes, to vectors."""

    convolutions: Nature | Impala
    dense: Dense
    height_axis: int = eqx.field(static=True)
    scale: float = eqx.field(static=True)

    def __init__(self, kind: Encoder, spaces: Spaces, path: Path, rng: np.random.Generator, gain: float | None) -> None:
        frame: Any = dict(spaces.view.frames.leaves)[path]
        axis, stack = height_axis(frame.shape), spaces.view.stack
        size = frame.shape[axis : axis + 2]
        if kind == "nature" and min(size) < SMALLEST_IMAGE:
            raise PacelineError(
                f"The nature encoder needs images of {SMALLEST_IMAGE}×{SMALLEST_IMAGE} or more, got {frame}. "
                "Use encoder='impala' or 'flat', or Resize."
            )
        channels = stack * math.prod(frame.shape) // math.prod(size)
        self.convolutions = (Nature if kind == "nature" else Impala)(channels, rng, gain)
        output = jax.eval_shape(lambda x: self.convolutions(x, 1.0), np.zeros((1, *size, channels), np.float32))
        self.dense = Dense(output.size, self.convolutions.WIDTH, rng, gain)
        self.height_axis, self.scale = 1 + (stack > 1) + axis, 1 / 255 if (frame.high == 255).all() else 1.0

    def __call__(self, images: Array) -> Float[Array, "batch width"]:
        if (count := -(-len(images) // MOST_AT_ONCE)) == 1:
            return relu(self.dense(self._convolve(images)))
        padded = jnp.pad(images, ((0, -len(images) % count), *[(0, 0)] * (images.ndim - 1)))
        convolved = jax.lax.map(lambda some: self._convolve(some), padded.reshape(count, -1, *images.shape[1:]))
        return relu(self.dense(convolved.reshape(len(padded), -1)[: len(images)]))

    def _convolve(self, images: Array) -> Array:
        x = jnp.moveaxis(images, (self.height_axis, self.height_axis + 1), (1, 2))
        return self.convolutions(x.reshape(*x.shape[:3], -1), self.scale).reshape(len(x), -1)


def find_images(spaces: Spaces, *, surely: bool) -> tuple[Path, ...]:
    """The parts of an observation that can be convolved; if `surely`, only those that are large and plainly images."""
    view = spaces.view
    shapes = {path: leaf.shape for path, leaf in view.frames.leaves if isinstance(leaf, Box) and len(leaf.shape) > 1}
    if surely:
        return tuple(path for path in shapes if path in view.images and shorter_side(shapes[path]) >= SMALLEST_IMAGE)
    return tuple(
        path for path in shapes if path in view.images or len(shapes[path]) > 2 or len(view.frames.leaves) == 1
    )
