"""Critic-regularised regression (Wang et al., 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.off_policy import tracking
from paceline.algorithms.offline import OfflineSettings, State, log_likelihood, repeated, stop, tau_setting
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import noise
from paceline.maths.random import generator
from paceline.networks.packed import Packed
from paceline.networks.values import Critics
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class CRR(OfflineSettings):
    """For any actions. It clones those that its critic prefers to the policy's own.

    Unlike the paper, the critic gives a mean and not a distribution, and the policy has no target network.
    """

    tau: float = tau_setting()
    weighting: Literal["exp", "binary"] = setting("exp", "an action counts by its advantage, or only if it has one")
    beta: float = setting(1.0, "with exp, what advantages are divided by", above=0)
    max_weight: float = setting(20.0, "most that one action counts", at_least=1)
    samples: int = setting(4, "actions of the policy that a logged one is compared with", at_least=1, at_most=1_000)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng, architecture = generator(key), self.architecture("stochastic", spaces)
        policy = self.first_policy(spaces, architecture, rng)
        critic = Packed.of(Critics(architecture, spaces, policy.latent_width, rng, count=1))
        return self.first_state(policy, critic, critic)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, actions = self.transitions(trajectories["replayed"]), state.policy.spaces.actions

        def policy_value(critic: Packed, latent: Any, count: int, key: PRNGKeyArray) -> Array:
            distribution = state.policy.network.head(latent)
            drawn = jax.vmap(distribution.sample)(noise(key, (count, len(rows.reward), distribution.noise_size)))
            taken = actions.clipped(jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), drawn))
            return stop(critic(repeated(latent, count), taken).reshape(count, -1).mean(0))

        def loss(network: Packed, critic: Packed) -> tuple[Array, Losses]:
            (now, later), keys = rows.latents(state.policy, network), jax.random.split(key)
            values, target = critic(now, rows.action), policy_value(state.targets, later, 1, keys[0])
            error, figures = self.critic_loss(rows, values, rows.reward + rows.discount * target)
            advantage = stop(values[0]) - policy_value(state.others, now, self.samples, keys[1])
            scaled = jnp.exp(jnp.minimum(advantage / self.beta, np.log(self.max_weight)))  # Eq. 4.
            weight = scaled if self.weighting == "exp" else advantage > 0  # Eq. 3.
            cloning = -rows.mean(weight * log_likelihood(rows, network.head(now)))  # Eq. 2.
            return error + cloning, figures | {"policy": cloning}

        stepped, losses = self.descend(loss, state, steps)
        return stepped._replace(targets=tracking(state.targets, stepped.others, self.tau)), losses, None
