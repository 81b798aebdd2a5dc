"""Soft actor-critic for discrete actions (Christodoulou, 2019), where sums over the actions replace samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Update
from paceline.algorithms.off_policy import tracking
from paceline.algorithms.soft import State, TemperatureSettings
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError
from paceline.maths.distributions import pick
from paceline.maths.random import generator
from paceline.networks.critics import ChoiceCritics
from paceline.networks.packed import Packed
from paceline.policy.policy import Policy
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class DiscreteSAC(TemperatureSettings):
    """Off-policy, for Discrete actions, with a policy that stays stochastic."""

    hidden: tuple[int, ...] = TemperatureSettings.default("hidden", (128, 128))
    batch: int = TemperatureSettings.default("batch", 64)
    updates_per_step: float = TemperatureSettings.default("updates_per_step", 0.25)
    temperature: float = TemperatureSettings.default("temperature", 0.2)
    entropy_share: float = setting(0.5, "the target entropy, as a share of the most there can be", at_least=0, below=1)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        if not isinstance(spaces.action, Discrete):
            raise PacelineError(f"DiscreteSAC needs Discrete actions, got {spaces.action}. Use SAC, BDQ or PPO.")
        rng, architecture = generator(key), self.architecture("stochastic", spaces)
        policy = Policy.of(spaces, architecture.build(spaces, rng), epsilon=0)
        critics = Packed.of(ChoiceCritics(architecture, spaces, policy.latent_width, rng))
        return self.first_state(policy, critics, critics)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, network = self.transitions(trajectories["replayed"]), state.policy.network
        temperature = jnp.exp(state.log_temperature)

        def soft_value(choices: Any, values: Array) -> Array:
            return (jax.nn.softmax(choices.logits) * values.min(0)).sum(1) + temperature * choices.entropy()  # Eq. 10.

        def critic_loss(critics: Packed, actor: Packed) -> tuple[Array, tuple[Any, ...]]:
            now, later = rows.latents(state.policy, actor)
            target = rows.reward + rows.discount * soft_value(network.head(later), state.targets(later))
            taken = pick(values := critics(now), rows.action)
            error, figures = self.critic_loss(rows, taken, target)
            return error, (figures, now, values, jnp.abs(taken - target).mean(0))

        slopes = jax.grad(critic_loss, (0, 1), has_aux=True)
        (gradients, torso_gradients), (losses, now, values, errors) = slopes(state.critics, network)
        critics, critic_optimizer = self.descent().step(state.critics, gradients, state.critic_optimizer, steps)

        def actor_loss(actor: Packed) -> tuple[Array, tuple[Array, Array]]:
            choices = actor.head(now)
            most = jnp.log(jnp.isfinite(choices.logits).sum(1))  # With a mask, there is less.
            return -rows.mean(soft_value(choices, values)), (rows.mean(choices.entropy()), rows.mean(most))  # Eq. 12.

        (error, (entropy, most)), gradients = jax.value_and_grad(actor_loss, has_aux=True)(network)
        excess = entropy - self.entropy_share * most
        actor, log_temperature, actor_optimizer = self.actor_step(state, gradients, torso_gradients, excess, steps)
        policy, targets = replace(state.policy, network=actor), tracking(state.targets, critics, self.tau)
        losses |= {"actor": error, "entropy": entropy, "temperature": temperature}
        return (
            State(policy, critics, targets, log_temperature, actor_optimizer, critic_optimizer),
            losses,
            rows.by_draw(errors),
        )
