"""Observations of any supported space as one flat vector a row."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary
from jaxtyping import Array, Float

from paceline.data.layout import Layout, Leaf, Tree, branch, choices


def encode(layout: Layout, observation: Tree) -> Float[Array, "batch feature"]:
    """Choices become one-hot, pixels are scaled to [0, 1], and other numbers stay as they are."""
    return jnp.concatenate([_encode(leaf, branch(observation, path)) for path, leaf in layout.leaves], axis=1)


def feature_count(layout: Layout) -> int:
    return sum(_width(leaf) for _, leaf in layout.leaves)


def measurements(layout: Layout) -> np.ndarray:
    """Which features are numbers of unknown scale, and so worth normalising."""
    wanted = [isinstance(leaf, Box) and not _is_pixels(leaf) for _, leaf in layout.leaves]
    return np.repeat(wanted, [_width(leaf) for _, leaf in layout.leaves])


def _encode(leaf: Leaf, values: Array) -> Array:
    values = values.reshape(len(values), -1)
    if isinstance(leaf, Box | MultiBinary):
        return values.astype(jnp.float32) / 255 if _is_pixels(leaf) else values.astype(jnp.float32)
    starts, counts = (part.ravel().tolist() for part in choices(leaf))
    entries = enumerate(zip(starts, counts, strict=True))
    return jnp.concatenate([jax.nn.one_hot(values[:, i] - start, n, dtype=jnp.float32) for i, (start, n) in entries], 1)


def _width(leaf: Leaf) -> int:
    return math.prod(leaf.shape) if isinstance(leaf, Box | MultiBinary) else int(choices(leaf)[1].sum())


def _is_pixels(leaf: Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())
