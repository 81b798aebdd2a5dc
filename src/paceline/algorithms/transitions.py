"""Draws from replay as the n-step transitions that value-based algorithms learn from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from paceline.data.layout import Tree
from paceline.data.trajectory import Trajectory
from paceline.maths import masked_mean, n_step_return
from paceline.networks.packed import Packed
from paceline.networks.torso import flatten
from paceline.policy.policy import Policy

PerRow = Float[Array, " row"]


class Terms(NamedTuple):
    """What a user's own loss is given. `value` is `[row]`, or with several critics `[critic, row]`."""

    loss: PerRow  # The algorithm's own.
    value: Array
    target: PerRow
    action: Tree


class Transitions(NamedTuple):
    """One from each of the first `starts` rows of each draw. A target is `reward + discount * later value`."""

    drawn: Trajectory
    starts: int
    action: Tree
    reward: PerRow
    discount: PerRow
    last: Int[Array, " row"]  # The row of the draw whose next observation is the later one.
    valid: Bool[Array, " row"]

    @property
    def views(self) -> tuple[Tree, Tree]:
        return self._pair(self.drawn.observation, self.drawn.next_observation)

    def latents(self, policy: Policy, network: Packed, anew: Any = None) -> tuple[Any, Any]:
        """What the head of `network` reads at each transition's first observation, and at its later one."""
        if policy.remembers:
            return self._pair(*policy.latents(network, self.drawn, anew))
        now, later = (network.embed(policy.features(views)) for views in self.views)
        return now, later

    def real(self, values: Array) -> Array:
        """With zeros for padding, where a value may be that of a forbidden action."""
        return values if self.starts == 1 else jnp.where(self.valid, values, 0)

    def mean(self, values: PerRow, *, weighted: bool = False) -> Float[Array, ""]:
        if weighted and self.drawn.weight is not None:
            values = values * jnp.tile(self.drawn.weight, self.starts)
        return values.mean() if self.starts == 1 else masked_mean(values, self.valid)

    def by_draw(self, errors: PerRow) -> Float[Array, " batch"]:
        """A sequence's error is mostly its largest (Kapturowski et al., 2019, section 2.3)."""
        if self.starts == 1:
            return errors
        sizes, valid = (each.reshape(self.starts, -1) for each in (jnp.abs(self.real(errors)), self.valid))
        return 0.9 * sizes.max(0) + 0.1 * sizes.sum(0) / valid.sum(0)

    def _pair(self, now: Tree, later: Tree) -> tuple[Tree, Tree]:
        def at_last(column: Array) -> Array:
            if len(column) == self.starts:
                return flatten(column)
            return column[self.last, np.tile(np.arange(column.shape[1]), self.starts)]

        return _first(now, self.starts), jax.tree.map(at_last, later)


def transitions(drawn: Trajectory, gamma: float, starts: int = 1, steps: int | None = None) -> Transitions:
    """Each has that many `steps`, or as many as the rows after the last start allow."""
    steps, lanes = steps or len(drawn.valid) - starts + 1, drawn.valid.shape[1]
    windows = Trajectory(None, None, drawn.reward, None, drawn.first, drawn.terminated, drawn.truncated, drawn.valid)
    if steps < len(drawn.valid):
        rows = np.arange(steps)[:, None] + np.arange(starts)
        windows = jax.tree.map(lambda column: column[rows].reshape(steps, -1), windows)
    reward, discount, last = n_step_return(windows, gamma)
    last += np.arange(starts, dtype=np.int32).repeat(lanes)
    return Transitions(drawn, starts, _first(drawn.action, starts), reward, discount, last, windows.valid[0])


def _first(tree: Tree, count: int) -> Tree:
    return flatten(jax.tree.map(lambda column: column[:count], tree))
