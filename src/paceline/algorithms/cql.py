"""Conservative Q-learning (Kumar et al., 2020): values are pushed down for actions that the logs did not take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.off_policy import tracking
from paceline.algorithms.offline import OfflineSettings, State, repeated, stop, tau_setting
from paceline.algorithms.transitions import Transitions
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import noise
from paceline.maths.random import generator
from paceline.networks.packed import Packed
from paceline.networks.values import Critics, side_by_side
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class CQL(OfflineSettings):
    """On double DQN for Discrete actions, and on SAC for bounded continuous ones. The penalty's weight is fixed."""

    tau: float = tau_setting()
    alpha: float | None = setting(None, "weight of the penalty; none is 1 for choices and 5 otherwise", at_least=0)
    samples: int = setting(
        10, "continuous actions of each of three kinds that the penalty is over", at_least=1, at_most=1_000
    )

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng, discrete = generator(key), self.require_bounded(spaces, or_discrete=True)
        architecture = self.architecture("values" if discrete else "squashed", spaces)
        policy = self.first_policy(spaces, architecture, rng, epsilon=0.05 if discrete else None)
        if discrete:
            return self.first_state(policy, None, policy.network)
        critics = Packed.of(Critics(architecture, spaces, policy.latent_width, rng, count=2))
        return self.first_state(policy, (critics, np.float32(0)), critics)  # With the temperature's logarithm.

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, discrete = self.transitions(trajectories["replayed"]), state.others is None
        loss = self._of_choices(state, rows) if discrete else self._of_intervals(state, rows, key)
        stepped, losses = self.descend(loss, state, steps)
        tracked = stepped.policy.network if discrete else stepped.others[0]
        return stepped._replace(targets=tracking(state.targets, tracked, self.tau)), losses, None

    def _of_choices(self, state: State, rows: Transitions) -> Any:
        next_values = state.targets.head(rows.latents(state.policy, state.targets)[1])

        def loss(network: Packed, _: None) -> tuple[Array, Losses]:
            values, best = map(network.head, rows.latents(state.policy, network))
            taken = rows.real(values.value_of(rows.action))
            error, figures = self.critic_loss(
                rows, taken[None], rows.reward + rows.discount * next_values.value_of(best.mode())
            )
            penalty = rows.mean(jax.nn.logsumexp(values.values, 1) - taken)
            return error / 2 + (1 if self.alpha is None else self.alpha) * penalty, figures | {
                "penalty": penalty
            }  # Eq. 4.

        return loss

    def _of_intervals(self, state: State, rows: Transitions, key: PRNGKeyArray) -> Any:
        count, width = self.samples, state.policy.spaces.actions.width
        own_noise, *draws = jnp.split(noise(key, (1 + 3 * count, len(rows.reward), width)), 1 + count * np.arange(3))

        def drawn(distribution: Any, noises: Array) -> tuple[Array, Array]:
            def one(each: Array) -> tuple[Array, Array]:
                action, log_prob = distribution.sample_with_log_prob(each)
                return side_by_side(action), log_prob

            return jax.vmap(one)(noises)

        def loss(network: Packed, others: tuple[Packed, Array]) -> tuple[Array, Losses]:
            (critics, log_temperature), (now, later) = others, rows.latents(state.policy, network)
            here, there = network.head(stop(now)), network.head(later)
            # Appendix F: the sum over actions, by importance sampling from the policy here and next, and at random.
            uniform = 2 * draws[2] - 1, jnp.full(draws[2].shape[:2], -width * math.log(2))
            actions, log_probs = stop(
                jax.tree.map(lambda *x: jnp.concatenate(x), drawn(here, draws[0]), drawn(there, draws[1]), uniform)
            )
            spread = critics(repeated(now, 3 * count), actions.reshape(-1, width)).reshape(-1, *log_probs.shape)
            taken = critics(now, rows.action)
            penalty = rows.mean((jax.nn.logsumexp(spread - log_probs, 1) - math.log(3 * count) - taken).sum(0))
            # As in the authors' code, targets have no entropy bonus.
            target = rows.reward + rows.discount * state.targets(later, there.mode()).min(0)
            error, figures = self.critic_loss(rows, taken, target)

            (action,), (log_prob,) = drawn(here, own_noise)
            temperature, entropy = stop(jnp.exp(log_temperature)), -stop(rows.mean(log_prob))
            actor = rows.mean(temperature * log_prob - state.others[0](stop(now), action).min(0))
            total = (
                error
                + (5 if self.alpha is None else self.alpha) * penalty
                + actor
                + log_temperature * (entropy + width)
            )
            return total, figures | {"penalty": penalty, "actor": actor, "entropy": entropy, "temperature": temperature}

        return loss
