"""Ape-X (Horgan et al., 2018): Q-learning from many samplers, each with its own epsilon, through prioritised replay."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from paceline.algorithms.base import Needs
from paceline.algorithms.dqn import MeanValues
from paceline.algorithms.on_policy import lag_setting
from paceline.algorithms.transitions import transitions
from paceline.data.trajectory import LEAST_ERROR, Trajectory
from paceline.maths import Schedule
from paceline.policy.policy import Policy
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class ApeX(MeanValues):
    """Off-policy, for whole-number actions, on a cluster. It learns as DQN does."""

    epsilon: float | Schedule = setting(0.4, "the first copy's chance of a random action", at_least=0, at_most=1)
    ladder: float = setting(7.0, "the last copy's is epsilon to the power of 1 + this", at_least=0, at_most=100)
    prioritized: bool = MeanValues.default("prioritized", True)
    batch: int = MeanValues.default("batch", 256)
    updates_per_step: float = MeanValues.default("updates_per_step", 1 / 32)
    capacity: int = MeanValues.default("capacity", 1_000_000)
    max_lag: int = lag_setting(32)

    @property
    def needs(self) -> Needs:
        return replace(self.usual_needs, max_lag=self.max_lag, ladder=self.ladder)

    def priorities(self, policy: Policy, fresh: Trajectory) -> Float[Array, "time lane"]:
        """Each new row's n-step error, by the network that acted (appendix F)."""
        padded = jax.tree.map(lambda x: jnp.pad(x, [(0, self.n_step - 1)] + [(0, 0)] * (x.ndim - 1)), fresh)
        rows = transitions(padded, self.gamma, len(fresh.valid))
        now, later = map(policy.network.head, rows.latents(policy, policy.network))
        errors = now.value_of(rows.action) - rows.reward - rows.discount * later.value_of(later.mode())
        return jnp.abs(rows.real(errors)).reshape(fresh.valid.shape) + LEAST_ERROR
