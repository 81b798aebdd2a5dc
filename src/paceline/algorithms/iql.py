"""Implicit Q-learning (Kostrikov et al., 2022). It never asks for the value of an action that is not in the logs."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.off_policy import tracking
from paceline.algorithms.offline import OfflineSettings, State, log_likelihood, stop, tau_setting
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths.random import generator
from paceline.networks.packed import Packed
from paceline.networks.values import Critics
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class IQL(OfflineSettings):
    """For any actions. The first one to try when the logs are of mixed quality."""

    tau: float = tau_setting()
    expectile: float = setting(0.7, "how far a state's value leans to its best logged action", above=0, below=1)
    beta: float = setting(3.0, "how much advantages count; 0 is behaviour cloning", at_least=0)
    max_weight: float = setting(100.0, "most that one action counts", at_least=1)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng, architecture = generator(key), self.architecture("stochastic", spaces)
        policy = self.first_policy(spaces, architecture, rng)
        critics = Packed.of(Critics(architecture, spaces, policy.latent_width, rng, count=2))
        return self.first_state(policy, (critics, Packed.of(architecture.mlp(policy.latent_width, 1, rng))), critics)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows = self.transitions(trajectories["replayed"])

        def loss(network: Packed, others: tuple[Packed, Packed]) -> tuple[Array, Losses]:
            (critics, value), (now, later) = others, rows.latents(state.policy, network)
            advantage = stop(state.targets(now, rows.action).min(0)) - value(now)[:, 0]
            leaning = rows.mean(jnp.abs(self.expectile - (advantage < 0)) * advantage**2)  # Eq. 5.
            target = rows.reward + rows.discount * value(later)[:, 0]
            error, figures = self.critic_loss(rows, critics(now, rows.action), target)  # Eq. 6.
            weight = stop(jnp.exp(jnp.minimum(self.beta * advantage, np.log(self.max_weight))))
            cloning = -rows.mean(weight * log_likelihood(rows, network.head(now)))  # Eq. 7.
            return leaning + error + cloning, figures | {"value": leaning, "policy": cloning}

        state, losses = self.descend(loss, state, steps)
        return state._replace(targets=tracking(state.targets, state.others[0], self.tau)), losses, None
