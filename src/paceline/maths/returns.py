"""Return estimators over `[time, lane]` trajectories."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from paceline.data.trajectory import Trajectory
from paceline.maths.moments import Moments


def continues(trajectory: Trajectory) -> Bool[Array, "time lane"]:
    """Whether the next row is the next step of the same episode."""
    follows = (trajectory.valid & ~trajectory.first)[1:]
    return jnp.pad(follows, ((0, 1), (0, 0))) & trajectory.valid & ~trajectory.terminated & ~trajectory.truncated


def gae(
    trajectory: Trajectory,
    values: Float[Array, "time lane"],
    next_values: Float[Array, "time lane"],
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "time lane"]:
    """Generalised advantage estimates (Schulman et al., 2016, eq. 16). `next_values` are of `next_observation`."""
    deltas = _td_errors(trajectory, values, next_values, gamma)
    return _summed_back(deltas, continues(trajectory), gamma * gae_lambda)


def vtrace(
    trajectory: Trajectory,
    values: Float[Array, "time lane"],
    next_values: Float[Array, "time lane"],
    ratios: Float[Array, "time lane"],
    gamma: float,
    trace_lambda: float = 1.0,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
) -> tuple[Float[Array, "time lane"], Float[Array, "time lane"]]:
    """Advantages and value targets (Espeholt et al., 2018, section 4). `ratios` are of the learner to the actor.

    An advantage looks ahead by the same `trace_lambda`, so that it equals GAE's where all ratios are 1.
    """
    rho, c, goes_on = jnp.minimum(rho_bar, ratios), trace_lambda * jnp.minimum(c_bar, ratios), continues(trajectory)
    deltas = _td_errors(trajectory, values, next_values, gamma)
    corrections = _summed_back(rho * deltas, goes_on, gamma, c)  # Eq. 1, as in remark 1.
    later = jnp.where(goes_on, jnp.roll(corrections, -1, axis=0), 0)
    return rho * (deltas + gamma * trace_lambda * later), values + corrections


def _td_errors(trajectory: Trajectory, values: Array, next_values: Array, gamma: float) -> Array:
    # A time limit is not a failure, so a truncated row still bootstraps.
    return trajectory.reward + gamma * jnp.where(trajectory.terminated, 0, next_values) - values


def _summed_back(terms: Array, goes_on: Array, decay: float, traces: Array | None = None) -> Array:
    def earlier(total: Array, row: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        term, follows, trace = row
        total = term + (decay if trace is None else decay * trace) * jnp.where(follows, total, 0)
        return total, total

    return jax.lax.scan(earlier, jnp.zeros_like(terms[0]), (terms, goes_on, traces), reverse=True)[1]


def n_step_return(
    trajectory: Trajectory, gamma: float
) -> tuple[Float[Array, " lane"], Float[Array, " lane"], Int[Array, " lane"]]:
    """From each lane's first row to its last or to the episode's end: `(reward, discount, last)`.

    The target is `reward + discount * value(next_observation[last])`.
    """
    stops = ~continues(trajectory)
    last = jnp.argmax(stops, axis=0) if len(stops) > 1 else jnp.zeros(stops.shape[1], jnp.int32)
    time = np.arange(len(stops))[:, None]
    powers = (gamma**time).astype(np.float32)
    reward = jnp.where(time <= last, powers * trajectory.reward, 0).sum(0)
    discount = jnp.where((time == last) & ~trajectory.terminated, gamma * powers, 0).sum(0)
    return reward, discount, last


class RewardScale(NamedTuple):
    """Divides rewards by the running deviation of the discounted return, and clips them to ±10."""

    returns: Any
    moments: Moments

    @classmethod
    def start(cls, lanes: int) -> Self:
        return cls(np.zeros(lanes, np.float32), Moments.start(1))

    def apply(self, trajectory: Trajectory, gamma: float) -> tuple["RewardScale", Trajectory]:
        def later(total: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            reward, first, valid = row
            total = jnp.where(valid, jnp.where(first, 0, gamma * total) + reward, total)
            return total, total

        carried, returns = jax.lax.scan(later, self.returns, (trajectory.reward, trajectory.first, trajectory.valid))
        moments = self.moments.update(returns.reshape(-1, 1), trajectory.valid.reshape(-1))
        scaled = jnp.clip(trajectory.reward / moments.deviation, -10, 10)
        return RewardScale(carried, moments), trajectory._replace(reward=scaled)
