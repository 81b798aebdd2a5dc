"""Monotonic advantage re-weighted imitation learning (Wang et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.offline import OfflineSettings, State, log_likelihood, stop
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Schedule
from paceline.maths.random import generator
from paceline.networks.packed import Packed
from paceline.settings import setting

_AVERAGED_UPDATES = 100


@dataclass(frozen=True, kw_only=True)
class MARWIL(OfflineSettings):
    """For any actions. It clones the logs, with more weight on the actions that did better than usual.

    Unlike the paper, a return is `n_step` rewards and then a value, so that a time limit does not look like a failure.
    """

    learning_rate: float | Schedule = setting(1e-3, "Adam's step size", at_least=0)
    beta: float = setting(1.0, "how much advantages count; 0 is behaviour cloning", at_least=0)
    max_weight: float = setting(20.0, "most that one action counts", at_least=1)
    n_step: int = OfflineSettings.default("n_step", 32)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng, architecture = generator(key), self.architecture("stochastic", spaces)
        policy = self.first_policy(spaces, architecture, rng)
        # In place of targets, it keeps the advantages' mean square.
        return self.first_state(policy, Packed.of(architecture.mlp(policy.latent_width, 1, rng)), np.float32(0))

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows = self.transitions(trajectories["replayed"])
        share = 1 / jnp.minimum(state.optimizer.updates + 1, _AVERAGED_UPDATES)

        def loss(network: Packed, critic: Any) -> tuple[Array, Losses]:
            now, later = rows.latents(state.policy, network)
            value, target = critic(now)[:, 0], stop(rows.reward + rows.discount * critic(later)[:, 0])
            advantage = stop(rows.real(target - value))
            square = state.targets + share * (rows.mean(advantage**2) - state.targets)  # c² in section 6.1.
            weight = jnp.exp(jnp.minimum(self.beta * advantage / jnp.sqrt(square + 1e-8), np.log(self.max_weight)))
            cloning = -rows.mean(weight * log_likelihood(rows, network.head(now)))  # Algorithm 1.
            error, figures = self.critic_loss(rows, value[None], target)
            return cloning + error, figures | {"policy": cloning, "square": square}

        state, losses = self.descend(loss, state, steps)
        return state._replace(targets=losses.pop("square")), losses, None
