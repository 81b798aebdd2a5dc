"""A policy's view as the inputs of a network."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary
from jaxtyping import Array, Float

from paceline.data.actions import Choice
from paceline.data.layout import Leaf, Path, Tree, branch, choices
from paceline.data.masks import MASK
from paceline.data.spaces import Spaces


class Features(NamedTuple):
    """Where there is only a `vector`, that array stands for its `Features`."""

    vector: Float[Array, "batch feature"]
    images: tuple[Array, ...] = ()  # As they are in the view.
    allowed: Tree = None  # For each whole-number part of the action, `[batch, ..., choice]`.

    @classmethod
    def of(cls, features: Any) -> "Features":
        return features if isinstance(features, cls) else cls(features)

    def plainest(self) -> Any:
        return self if self.images or self.allowed is not None else self.vector


class Inputs:
    """The parts of the observation at `images` are kept apart, for an encoder. All else is joined in one vector."""

    def __init__(self, spaces: Spaces, images: tuple[Path, ...] = ()) -> None:
        self._spaces, self._view, self.images = spaces, spaces.view, images
        self._flat = [(path, leaf) for path, leaf in self._view.seen.leaves if path not in images]
        widths = [_width(leaf) for _, leaf in self._flat]
        self.width = sum(widths) + self._view.previous_size
        wanted = [isinstance(leaf, Box) and not is_pixels(leaf) for _, leaf in self._flat]
        self.measurements = np.repeat([*wanted, False], [*widths, self._view.previous_size])
        """Which features are numbers of unknown scale, and so worth normalising."""

    def encode(self, view: Tree) -> Features:
        """Choices become one-hot, pixels are scaled to [0, 1], and other numbers stay as they are."""
        seen = view if self._view.is_raw else view["observation"]
        images = tuple(branch(seen, path) for path in self.images)
        pieces = [_encode(leaf, branch(seen, path)) for path, leaf in self._flat]
        pieces += [view["previous"]] if self._view.previous_size else []
        vector = jnp.concatenate(pieces, axis=1) if pieces else jnp.zeros((len(images[0]), 0), jnp.float32)
        return Features(vector, images, self._allowed(view[MASK]) if self._view.masks else None)

    def split(self, features: Features) -> tuple[Tree, Array]:
        """Back in the observation's own nesting and shapes, as floats; and the previous action and reward."""
        *pieces, previous = jnp.split(
            features.vector, np.cumsum([_width(leaf) for _, leaf in self._flat], dtype=int), 1
        )
        leaves = dict(self._view.seen.leaves)
        parts = {path: scaled(leaves[path], image) for path, image in zip(self.images, features.images, strict=True)}
        for (path, leaf), piece in zip(self._flat, pieces, strict=True):
            parts[path] = piece.reshape(len(piece), *leaf.shape) if isinstance(leaf, Box | MultiBinary) else piece
        return self._view.seen.nest(parts.__getitem__), previous

    def _allowed(self, masks: Array) -> Tree:
        allowed, start = {}, 0
        for path, part in self._spaces.actions.parts.items():
            if isinstance(part, Choice):
                own, start = by_entry(part, masks[:, start : start + part.width] > 0, False), start + part.width
                # Nothing may be allowed at an episode's end or in padding, where the result is not used.
                allowed[path] = own | (~own.any(-1, keepdims=True) & part.possible)
        return self._spaces.actions.nest(allowed.get)


def by_entry(part: Choice, values: Array, padding: Any) -> Array:
    """From `[batch, all choices]` to `[batch, ..., choice]`. Entries with fewer choices than the rest are padded."""
    if (possible := part.possible).all():
        return values.reshape(-1, *possible.shape)
    return jnp.where(possible, values[:, np.cumsum(possible).reshape(possible.shape) - 1], padding)


def is_pixels(leaf: Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())


def scaled(leaf: Leaf, values: Array) -> Array:
    return values.astype(jnp.float32) / 255 if is_pixels(leaf) else values.astype(jnp.float32)


def _encode(leaf: Leaf, values: Array) -> Array:
    values = values.reshape(len(values), -1)
    if isinstance(leaf, Box | MultiBinary):
        return scaled(leaf, values)
    starts, counts = (part.ravel().tolist() for part in choices(leaf))
    entries = enumerate(zip(starts, counts, strict=True))
    return jnp.concatenate([jax.nn.one_hot(values[:, i] - start, n, dtype=jnp.float32) for i, (start, n) in entries], 1)


def _width(leaf: Leaf) -> int:
    return math.prod(leaf.shape) if isinstance(leaf, Box | MultiBinary) else int(choices(leaf)[1].sum())
