"""Reads a team's trajectories, where a lane is a copy of the game and a row is a step of all of its agents."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from paceline.data.layout import Tree
from paceline.data.team import ABSENT, JOINING
from paceline.data.trajectory import Trajectory
from paceline.maths import Moments


def apart(team: Trajectory) -> Trajectory:
    """With a lane for each agent of each copy. Rewards and endings are the team's."""
    size, status = team.observation["status"].shape[2], _lanes(team.observation["status"])
    reward, terminated, truncated, valid = (
        column.repeat(size, axis=1) for column in (team.reward, team.terminated, team.truncated, team.valid)
    )
    burn_in = None
    if team.burn_in is not None:
        earlier, real = team.burn_in
        burn_in = _lanes(earlier["agents"]), real.repeat(size, axis=1) & (_lanes(earlier["status"]) != ABSENT)
    views, action, next_views, carry = _lanes(
        (team.observation["agents"], team.action, team.next_observation["agents"], team.carry)
    )
    first, valid = status == JOINING, valid & (status != ABSENT)
    return Trajectory(views, action, reward, next_views, first, terminated, truncated, valid, None, carry, burn_in)


def together(tree: Tree, size: int) -> Tree:
    """`[time, lane, ...]` arrays of agents as `[time, copy, agent, ...]`."""
    return jax.tree.map(lambda column: column.reshape(len(column), -1, size, *column.shape[2:]), tree)


def standardized(moments: Moments, state: Any) -> Float[Array, "*rows state"]:
    return jnp.clip(moments.normalize(state), -10, 10)


def _lanes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:]), tree)
