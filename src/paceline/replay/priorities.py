"""A sum tree for prioritised replay (Schaul et al., 2016)."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# Wide nodes make a shallow tree, and each level is a few vector operations for the whole batch.
FAN_OUT = 16


class SumTree(NamedTuple):
    levels: tuple[Any, ...]  # Leaves first. Each is [node, child].

    @classmethod
    def start(cls, size: int) -> Self:
        return cls.of(np.zeros(size, np.float32))

    @classmethod
    def of(cls, masses: np.ndarray) -> Self:
        levels: list[np.ndarray] = []
        while not levels or len(masses) > 1:
            levels.append(np.pad(masses, (0, -len(masses) % FAN_OUT)).reshape(-1, FAN_OUT))
            masses = levels[-1].sum(1)
        return cls(tuple(levels))

    def set(self, index: Int[Array, " row"], mass: Float[Array, " row"]) -> "SumTree":
        levels = []
        for level in self.levels:
            index, child = index // FAN_OUT, index % FAN_OUT
            levels.append(level.at[index, child].set(mass))
            mass = levels[-1][index].sum(1)  # Summed afresh, so that rounding errors cannot build up.
        return SumTree(tuple(levels))

    def draw(self, noise: Float[Array, "level row"]) -> tuple[Int[Array, " row"], Float[Array, " row"]]:
        """Leaves in proportion to their mass, and that mass. An empty leaf is never drawn, whatever the noise."""
        index, children = jnp.zeros(noise.shape[1], jnp.int32), np.arange(FAN_OUT, dtype=np.int32)
        for level, point in zip(reversed(self.levels), noise, strict=True):
            masses = level[index]
            before = jnp.where(children[:, None] > children, masses[:, None, :], 0).sum(2)
            reached = (masses > 0) & (before <= (point * masses.sum(1))[:, None])
            child = jnp.where(reached, children, 0).max(1)
            index, mass = index * FAN_OUT + child, jnp.where(children == child[:, None], masses, 0).sum(1)
        # Tying the index to the mass tells XLA that this read comes before the next write, or it would copy the tree.
        return jnp.where(mass > 0, index, 0), mass
