"""Hindsight replay (Andrychowicz et al., 2017): most draws are given a goal that their episode really reached."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from paceline.data.trajectory import Trajectory
from paceline.envs.goals import ACHIEVED, DESIRED, Judge
from paceline.maths import noise
from paceline.maths.masks import where_lanes


@jax.tree_util.register_static
@dataclass(frozen=True)
class Hindsight:
    share: float
    strategy: Literal["future", "final", "episode"]
    judge: Judge

    def relabelled(self, replay: Any, drawn: Trajectory, row: Array, lane: Array, key: PRNGKeyArray) -> Trajectory:
        """`drawn` starts at `row` of each `lane`. All of a draw's rows get the same goal."""
        chance, place = noise(key, (2, len(row)))
        later, size = _rows_after(replay, row, lane), len(replay.age)
        held_before = replay.cursors[1][lane] - (replay.cursors[0][lane] - row) % size
        earlier = jnp.minimum(replay.age[row, lane], held_before) if self.strategy == "episode" else 0
        offset = later if self.strategy == "final" else (place * (earlier + later + 1)).astype(jnp.int32) - earlier
        reached = _goals(replay.views((row + jnp.minimum(offset, later)) % size, lane, 1))[ACHIEVED]
        chosen, outcomes = chance < self.share, _goals(drawn.next_observation)
        goal = jax.vmap(where_lanes, (None, None, 0))(chosen, reached, outcomes[DESIRED])
        reward, terminated = self._judged(outcomes[ACHIEVED], goal)
        terminated = drawn.terminated if terminated is None else jnp.where(chosen, terminated, drawn.terminated)
        return drawn._replace(
            observation=_aiming_at(drawn.observation, goal),
            next_observation=_aiming_at(drawn.next_observation, goal),
            reward=jnp.where(chosen, reward, drawn.reward),
            terminated=terminated,
            truncated=drawn.truncated | (drawn.terminated & ~terminated),
        )

    def _judged(self, achieved: Array, goal: Array) -> tuple[Array, Array | None]:
        shape, flat = achieved.shape[:2], [each.reshape(-1, *each.shape[2:]) for each in (achieved, goal)]
        if self.judge.compiled:
            results = self.judge.judge(*flat, xp=jnp)
        else:
            like = jax.ShapeDtypeStruct((2, len(flat[0])), np.float32)
            results = jax.pure_callback(self.judge.judge, like, *flat, vmap_method="sequential")
        return results[0].reshape(shape), results[1].reshape(shape) > 0 if self.judge.ends else None


def _rows_after(replay: Any, row: Array, lane: Array) -> Int[Array, " batch"]:
    """In the same episode, found by halving: a row of a later one is younger than its distance from here."""
    size, age = len(replay.age), replay.age[row, lane]
    ahead = (replay.cursors[0][lane] - row) % size

    def halve(number: Array, found: Array) -> Array:
        further = found + ((1 << size.bit_length() - 1) >> number)
        return jnp.where(
            (further < ahead) & (replay.age[(row + further) % size, lane] == age + further), further, found
        )

    return jax.lax.fori_loop(0, size.bit_length(), halve, jnp.zeros_like(row))


def _goals(view: Any) -> Any:
    return view if DESIRED in view else view["observation"]


def _aiming_at(view: Any, goal: Array) -> Any:
    return view | {DESIRED: goal} if DESIRED in view else view | {"observation": view["observation"] | {DESIRED: goal}}
