"""Between a policy's unit actions (in [-1, 1], or choices counted from 0) and the environment's own."""

import math
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from paceline.data.layout import Layout, Leaf, Path, Tree, branch, choices, field
from paceline.errors import PacelineError

MOST_CHOICES = 1_000_000
# People write float32's largest number, or 1e10, for "no bound". Stretching [-1, 1] that far could not learn.
WIDEST_BOUND = 1e9


class Interval:
    """Continuous actions. Dimensions without two bounds are not scaled."""

    dtype = np.dtype(np.float32)

    def __init__(self, space: Box) -> None:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (np.abs(low) < WIDEST_BOUND) & (np.abs(high) < WIDEST_BOUND)
        inner_low, inner_high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.space, self.shape, self.bounded = space, space.shape, bool(bounded.all())
        self.width = math.prod(self.shape)
        self.centre = (inner_high + inner_low) / 2
        self.radius = np.where(inner_high > inner_low, (inner_high - inner_low) / 2, 1)
        self._scaled = bool(self.centre.any() or (self.radius != 1).any())
        self.unit_low, self.unit_high = self.to_unit(low), self.to_unit(high)

    def to_env(self, unit: Any, xp: Any = np) -> Any:
        scaled = self.centre + self.radius * unit if self._scaled else unit
        scaled = scaled.astype(self.space.dtype if xp is np else self.dtype, copy=False)
        return xp.minimum(xp.maximum(scaled, self.space.low), self.space.high)

    def to_unit(self, action: np.ndarray) -> np.ndarray:
        return ((action - self.centre) / self.radius).astype(self.dtype)


class Choice:
    """Whole-number actions."""

    dtype = np.dtype(np.int32)

    def __init__(self, space: Leaf) -> None:
        self.space, self.shape = space, space.shape or ()
        self.start, self.counts = choices(space)
        self._shifted, self.width = bool(self.start.any()), int(self.counts.sum())
        if not ((self.counts > 0) & (self.counts <= MOST_CHOICES)).all():
            raise PacelineError(f"The action space {space} has over {MOST_CHOICES:,} choices. Use a Box of floats.")

    @property
    def possible(self) -> np.ndarray:
        """`[..., choice]`: which choices each entry has, out of the most that any has."""
        return np.arange(self.counts.max()) < self.counts[..., None]

    def one_hot(self, unit: Any) -> Any:
        """`[batch, all choices]`, as truth values."""
        entry, choice = np.nonzero(self.possible.reshape(self.counts.size, -1))
        return unit.reshape(len(unit), -1)[:, entry] == choice

    def to_env(self, unit: Any, xp: Any = np) -> Any:
        return (unit + self.start if self._shifted else unit).astype(self.space.dtype if xp is np else self.dtype)

    def to_unit(self, action: np.ndarray) -> np.ndarray:
        return (action - self.start).astype(self.dtype)


class Actions(Layout):
    """An action space's layout, and its scaling."""

    def __init__(self, space: Space, name: str = "action") -> None:
        super().__init__(space, name)
        self.parts: dict[Path, Interval | Choice] = {
            path: Interval(leaf) if isinstance(leaf, Box) and np.dtype(leaf.dtype).kind == "f" else Choice(leaf)
            for path, leaf in self.leaves
        }
        self.width = sum(part.width for part in self.parts.values())
        self.has_choices = any(isinstance(part, Choice) for part in self.parts.values())
        self.unit_dtype = _dtype_of(self.nest(lambda path: np.dtype((self.parts[path].dtype, self.parts[path].shape))))

    def __reduce__(self) -> tuple[type, tuple[Space, str]]:
        return Actions, (self.space, self.name)

    def from_policy(self, tree: Tree) -> tuple[np.ndarray, np.ndarray]:
        """A policy's output for many lanes, as an array of the environment's actions and one of unit actions."""
        if not self.nested:
            unit = np.asarray(tree)
            return self.parts[()].to_env(unit), unit
        outputs = {path: np.asarray(branch(tree, path)) for path in self.parts}
        count = len(next(iter(outputs.values())))
        action, unit = self.zeros(count), np.zeros(count, self.unit_dtype)
        for path, part in self.parts.items():
            field(action, path)[...] = part.to_env(outputs[path])
            field(unit, path)[...] = outputs[path]
        return action, unit

    def to_unit(self, action: np.ndarray) -> np.ndarray:
        unit = np.zeros(len(action), self.unit_dtype)
        for path, part in self.parts.items():
            field(unit, path)[...] = part.to_unit(field(action, path))
        return unit

    def clipped(self, unit: Tree) -> Tree:
        """Unit actions as the environment would take them."""

        def clip(path: Path) -> Any:
            part, values = self.parts[path], branch(unit, path)
            return values.clip(part.unit_low, part.unit_high) if isinstance(part, Interval) else values

        return self.nest(clip)

    def unit_tree(self, unit: np.ndarray) -> Tree:
        return self.nest(lambda path: field(unit, path).copy()) if self.nested else unit.copy()


def _dtype_of(tree: Tree) -> np.dtype:
    if isinstance(tree, np.dtype):
        return tree
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return np.dtype([(str(key), _dtype_of(part)) for key, part in parts])
